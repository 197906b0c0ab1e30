"""Compiling and loading with a chosen set of plugins."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from vkcore.errors import VkcoreError
from vkcore.registry import selection
from vkcore.registry.discovery import Plugin, installed, normalize
from vkcore.testing.staleness import require_current_shaders


@contextmanager
def isolated_registry(*names: str, extra: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Within the block, the only plugins are the named installed ones and those of `extra`.

    `extra` maps a name to a module or another object that has hooks.
    """
    found = installed()
    if missing := [name for name in names if normalize(name) not in found]:
        raise VkcoreError(f"No such plugin: {', '.join(missing)}. Install it first.")
    plugins = [found[normalize(name)] for name in names]
    plugins += [
        Plugin(normalize(name), "0", [partial(lambda hooks: hooks, hooks)]) for name, hooks in (extra or {}).items()
    ]
    with selection.only(plugins):
        require_current_shaders()
        yield
