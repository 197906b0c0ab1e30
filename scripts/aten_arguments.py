"""Adds the installed PyTorch's operators to vkcore/program/aten_arguments.txt.

Run it after moving to a newer PyTorch. Operators that only an older one has stay in the list.
"""

from collections import defaultdict

import torch

from vkcore.program import aten, op_names

HEADER = """\
# The names of each ATen operator's arguments, so that a plugin can use them where PyTorch is not installed.
# Each line is "arguments: operators". It is written by scripts/aten_arguments.py; do not edit it.
"""


def installed_operators() -> dict[str, tuple[str, ...]]:
    """Each ATen operator that a program may hold, with the names of the arguments that its node has."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        op = aten.lookup(f"aten.{name}" if "." in name else f"aten.{name}.default") if namespace == "aten" else None
        if op is not None and not aten.impurity(op) and "backward" not in name:
            found[str(op)] = tuple(parameter.name for parameter in aten.parameters(op))
    return found


def main() -> None:
    groups = defaultdict(list)
    for op, arguments in sorted((op_names.aten_arguments() | installed_operators()).items()):
        groups[arguments].append(op.removeprefix("aten.").removesuffix(".default"))
    lines = [f"{' '.join(arguments)}: {' '.join(ops)}\n" for arguments, ops in sorted(groups.items())]
    op_names.ATEN_LISTING.write_text(HEADER + "".join(lines), "utf-8")


if __name__ == "__main__":
    main()
