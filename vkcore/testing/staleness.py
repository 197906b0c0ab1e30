"""Makes a test fail if a plugin's SPIR-V was not built from the shader sources beside it."""

import importlib.util
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path

from vkcore.errors import VkcoreError
from vkcore.kernel import glsl
from vkcore.records import OpImpl
from vkcore.registry import selection
from vkcore.registry.discovery import Plugin


class StaleShaders(VkcoreError, AssertionError):
    """It fails a test like any assertion, and `vkcore compile --compare` reports it like any refusal."""


def require_current_shaders() -> None:
    """Raise if a shader of an available plugin, or one of its own includes, changed after its SPIR-V was built.

    A change to the core's includes does not count, because SPIR-V that was built with earlier ones still runs.
    """
    folders = {folder for plugin in selection.available().values() for folder in _shader_folders(plugin)}
    if stale := stale_sources(folders):
        raise StaleShaders(
            f"The SPIR-V of these shaders is missing or older than their source: {', '.join(map(str, stale))}. "
            "Run `vkcore build-shaders`."
        )


def require_current_shaders_once() -> None:
    """The same, but only until it has passed once, for functions that tests call thousands of times."""
    _require_once(tuple(sys.path))


@cache
def _require_once(import_path: tuple[str, ...]) -> None:
    require_current_shaders()


def stale_sources(folders: Iterable[Path]) -> list[Path]:
    """The `.comp` files under these folders whose SPIR-V is missing or was built from other sources."""
    sources = sorted({source for folder in folders for source in glsl.find_sources(folder)})
    return [source for source in sources if not _is_current(source, _fingerprint(source))]


def _fingerprint(source: Path) -> tuple[str, int]:
    target = source.with_suffix(".spv")
    return glsl.source_hash(source, library=False), hash(target.read_bytes()) if target.is_file() else 0


@cache
def _is_current(source: Path, fingerprint: tuple[str, int]) -> bool:
    """Finding the stamp in SPIR-V is slow, so the answer is kept for as long as the files are unchanged."""
    return glsl.is_current(source, library=False)


def _shader_folders(plugin: Plugin) -> Iterator[Path]:
    if plugin.package:
        # An installed plugin's folder can be found without importing it.
        spec = importlib.util.find_spec(plugin.package)
        if spec and spec.submodule_search_locations:
            yield from map(Path, spec.submodule_search_locations)
        elif spec and spec.origin:
            yield Path(spec.origin).parent / "shaders"
        return
    # A plugin that a test put together has no package. Its shaders lie beside the files that define its kernels.
    for record in plugin.contents.records:
        build = record.build if isinstance(record, OpImpl) else None
        while isinstance(build, partial):
            build = build.func
        if inspect.isfunction(build) or inspect.ismethod(build):
            yield Path(inspect.getfile(build)).parent / "shaders"
