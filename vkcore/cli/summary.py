"""The tables that describe a program, for the terminal and the page alike."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vkcore.cli import tensors
from vkcore.cli.output import size_text
from vkcore.program.dtypes import ITEMSIZE
from vkcore.program.graph import Node, Value
from vkcore.program.op_names import reported_name
from vkcore.program.program import Program
from vkcore.program.report import describe_type, is_cpu_op, stages

_PLACES_SHOWN = 3
_TEXT_SHOWN = 80
_ROLES = {"needed": "needed", "optional": "used if installed", "compile": "not needed"}


class Section(NamedTuple):
    title: str
    columns: Sequence[str]  # A name that starts with ">" is aligned to the right.
    rows: Sequence[Sequence[object]]


def label(node: Node) -> str:
    """The name of the node's op, with a note of what was fused into it."""
    return " + ".join([*["norm"] * bool(node.norm), node.op, *["epilogue"] * bool(node.epilogue)])


def headline(program: Program) -> str:
    return f"{str(program.report).splitlines()[0]} Precision: {program.precision}."


def overview(program: Program, shown: str) -> list[Section]:
    """The tables about the whole file. The other tables describe the method named `shown`."""
    methods = [
        (name, ", ".join(tensors.named_inputs(method)), "shown below" * (name == shown))
        for name, method in program.methods.items()
    ]
    metadata = [
        (key, textwrap.shorten(text[: 10 * _TEXT_SHOWN], _TEXT_SHOWN)) for key, text in program.metadata.items()
    ]
    return [
        Section("Methods", ("name", "inputs", ""), methods if len(methods) > 1 else []),
        Section("Metadata", ("key", "text"), metadata),
    ]


def sections(program: Program, more_memory: Sequence[tuple[str, str]]) -> list[Section]:
    nodes = program.graph.nodes
    on_gpu = [node for node in nodes if node.place == "gpu"]
    fused = [node for node in on_gpu if node.norm or node.epilogue]
    used = [use for use in program.plugins if use.rewrites or use.role != "compile"]
    return [
        Section("Signature", ("kind", "name", "type"), _signature(program)),
        Section("Partitions", ("place", ">ops", "first", "last"), _partitions(program)),
        Section(
            "Ops on the GPU", (">count", "op", "plugin"), _counted(on_gpu, [reported_name(node.op) for node in on_gpu])
        ),
        Section("Fused into kernels", (">count", "op", "plugin"), _counted(fused, list(map(label, fused)))),
        Section("Ops on the CPU", (">count", "op", "why", "in"), _cpu_ops(nodes)),
        Section(
            "Plugins",
            ("name", "version", ">rewrites", "to run"),
            [(use.name, use.version, use.rewrites, _ROLES.get(use.role, use.role)) for use in used],
        ),
        Section("Memory", ("what", ">size"), [*_memory(program), *more_memory]),
        Section("Notes", ("note",), [(note,) for note in program.report.notes]),
    ]


def _signature(program: Program) -> list[tuple[str, ...]]:
    parameters = program.signature.parameters
    rows = [("input", name, describe_type(value)) for name, value in tensors.named_inputs(program).items()]
    rows += [
        ("fixed", name, repr(tree.content))
        for name, tree in zip(parameters.keys, parameters.children, strict=True)
        if tree.kind == "literal"
    ]
    rows += [("output", name, describe_type(value)) for name, value in tensors.named_outputs(program).items()]
    for value, low, high in program.signature.symbols:
        bounds = f"from {'any' if low is None else low} to {'any' if high is None else high}"
        rows.append(("size", str(value.size or value.name), bounds))
    return list(rows)


def _partitions(program: Program) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    count = 0
    for on_gpu, nodes in stages(program.graph):
        count += on_gpu
        place = f"GPU {count}" if on_gpu else "PyTorch" if any(map(is_cpu_op, nodes)) else "host"
        rows.append((place, len(nodes), nodes[0].op, nodes[-1].op))
    return rows


def _counted(nodes: list[Node], names: list[str]) -> list[tuple[object, ...]]:
    counts = Counter(zip(names, (node.plugin for node in nodes), strict=True))
    return [(count, *key) for key, count in counts.most_common()]


def _cpu_ops(nodes: list[Node]) -> list[tuple[object, ...]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for node in filter(is_cpu_op, nodes):
        groups.setdefault((node.op, node.reason), []).append(node.scope)
    rows: list[tuple[object, ...]] = []
    for key, scopes in groups.items():
        places = list(filter(None, dict.fromkeys(scopes)))
        rows.append((len(scopes), *key, ", ".join(places[:_PLACES_SHOWN] + ["..."] * (len(places) > _PLACES_SHOWN))))
    return rows


def _memory(program: Program) -> list[tuple[str, str]]:
    def size(values: list[Value]) -> str:
        return size_text(sum(math.prod(v.data.shape) * ITEMSIZE[v.dtype] for v in values if v.data is not None))

    values = program.graph.values()
    return [
        ("weights", size([value for value in values if value.is_constant])),
        ("mutable buffers", size([value for value in values if value.mutable])),
    ]
