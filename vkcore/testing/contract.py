"""Checks the rules that every plugin's package must follow."""

import ast
import importlib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import importlib_metadata

import vkcore
from vkcore.compiler.capture.decompositions import table_for
from vkcore.compiler.patterns.search import apply_patterns
from vkcore.errors import VkcoreError
from vkcore.program.graph import Graph
from vkcore.registry.discovery import installed, normalize
from vkcore.registry.registry import Registry
from vkcore.testing.staleness import stale_sources

_PUBLIC = {"vkcore.plugin", "vkcore.testing", *(f"vkcore.{name}" for name in vkcore.__all__)}
_HEAVY_IMPORTS = """
import sys
from vkcore.registry.discovery import installed
installed()[sys.argv[1]].contents
print("\\nimported:", *sorted({"torch", "vulkan"} & {name.removeprefix("vkcore.runtime.") for name in sys.modules}))
"""


def assert_valid_plugin(name: str) -> None:
    """Check an installed plugin's package, and list every fault.

    It loads without torch or Vulkan; states its API version; works with only the plugins that it declares; imports
    only vkcore's public names and its own dependencies; and ships `py.typed` and SPIR-V built from its own sources.
    """
    name = normalize(name)
    plugin = installed().get(name)
    if plugin is None:
        raise AssertionError(f"{name} is not installed, or has no entry point in the group vkcore")
    if plugin.contents.state != "ok":
        raise AssertionError(f"{name} is {plugin.contents.state}: {plugin.contents.problem}")
    hooks = plugin.loaders[0]()
    package = importlib.import_module(plugin.package)
    faults = [*_loading_faults(name, hooks), *_import_faults(name, package), *_file_faults(package)]
    if faults:
        raise AssertionError("\n- ".join([f"{name} breaks the plugin contract:", *faults]))


def _requirements(name: str, extras: bool) -> set[str]:
    try:
        lines = importlib_metadata.requires(name) or []
    except importlib_metadata.PackageNotFoundError:
        return set()
    return {normalize(re.split(r"[^\w.-]", line)[0]) for line in lines if extras or not re.search(r";.*extra", line)}


def _brought_by(name: str, extras: bool) -> set[str]:
    """The distribution, and all those that pip installs along with it."""
    found, pending = {name}, _requirements(name, extras)
    while pending:
        found |= pending
        pending = {needed for other in pending for needed in _requirements(other, False)} - found
    return found


def _loading_faults(name: str, hooks: object) -> Iterator[str]:
    if not hasattr(hooks, "VKCORE_API"):
        yield "its module does not state VKCORE_API"
    if "vkcore" not in _requirements(name, False):
        yield "vkcore is not among its dependencies"
    child = subprocess.run([sys.executable, "-c", _HEAVY_IMPORTS, name], capture_output=True, text=True, check=False)
    if child.returncode:
        yield f"it does not load in a new process: {child.stderr.strip()}"
    elif heavy := child.stdout.rpartition("imported:")[2].split():
        yield f"loading it imports {' and '.join(heavy)}: import that inside the functions that compile"
    declared = _brought_by(name, False)
    try:
        registry = Registry(plugin for plugin in installed().values() if plugin.name in declared)
        table_for(registry)
        # Searching an empty graph traces each pattern, and needs no sizes.
        apply_patterns(Graph(), registry, None)  # type: ignore[arg-type]
    except VkcoreError as error:
        yield f"with only the plugins that it declares: {error}"


def _sources(package: ModuleType) -> list[Path]:
    folders = getattr(package, "__path__", None)
    return (
        sorted(p for folder in folders for p in Path(folder).rglob("*.py"))
        if folders
        else [Path(str(package.__file__))]
    )


def _imports(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def _import_faults(name: str, package: ModuleType) -> Iterator[str]:
    allowed = _brought_by(name, True) | {"torch"}  # Torch is always installed where a model is compiled.
    at_hand = {*sys.stdlib_module_names, package.__name__}
    owners = importlib_metadata.packages_distributions()
    for path in _sources(package):
        for imported in dict.fromkeys(_imports(path)):
            top = imported.partition(".")[0]
            if top == "vkcore":
                if imported != top and ".".join(imported.split(".")[:2]) not in _PUBLIC:
                    yield f"{path.name} imports {imported}, which is private: use vkcore.plugin"
            elif top == "vulkan":
                yield f"{path.name} imports vulkan: only the core calls Vulkan"
            elif top not in at_hand and not allowed & set(map(normalize, owners.get(top, [top]))):
                yield f"{path.name} imports {top}, which its dependencies do not bring"


def _file_faults(package: ModuleType) -> Iterator[str]:
    for folder in map(Path, getattr(package, "__path__", ())):
        if not (folder / "py.typed").is_file():
            yield "it has no py.typed file"
        for source in stale_sources([folder]):
            yield f"the SPIR-V of {source.name} is missing or older than its source: run `vkcore build-shaders`"
