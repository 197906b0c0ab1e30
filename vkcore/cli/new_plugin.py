"""`vkcore new-plugin`."""

import keyword
import re
import shlex
import shutil
import sys
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from vkcore.errors import VkcoreError

_TEMPLATE = Path(__file__).parent / "template"


def new_plugin(name: Annotated[str, typer.Argument(metavar="NAME", help="Its name for pip, such as vk-mine.")]) -> None:
    """Write a working plugin, with tests, into ./NAME."""
    import importlib_metadata

    from vkcore.registry.discovery import normalize

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise VkcoreError(f"{name!r} cannot name a package. Use letters, digits and hyphens, as in vk-mine.")
    root, module = Path(name), normalize(name).replace("-", "_")
    if root.exists() or root.is_symlink():
        raise VkcoreError(f"{root} already exists. Choose another name, or move it away.")
    taken = {*sys.stdlib_module_names, *importlib_metadata.packages_distributions(), "vkcore", "tests"}
    if keyword.iskeyword(module) or module in taken or any(importlib_metadata.distributions(name=name)):
        raise VkcoreError(f"Python or an installed package already uses the name {module}. Choose another.")
    root.mkdir()
    try:
        for source in filter(Path.is_file, _TEMPLATE.rglob("*")):
            parts = [module if part == "package" else part for part in source.relative_to(_TEMPLATE).parts]
            target, content = root.joinpath(*parts), source.read_bytes()
            if source.suffix == ".in":
                target = target.with_suffix("")
                content = Template(content.decode()).substitute(name=normalize(name), module=module).encode()
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
    except BaseException:
        shutil.rmtree(root, ignore_errors=True)
        raise
    print(f"Wrote {root}/. Next:")
    print(f"  pip install -e {shlex.quote(f'./{name}[test]')}")
    print(f"  pytest {name}")
    print(f"  vkcore build-shaders {name}    # after you edit a shader")
