"""Which plugins a compile or a load uses."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from vkcore.errors import VkcoreError
from vkcore.registry.discovery import Plugin, installed, normalize
from vkcore.registry.registry import Registry

if TYPE_CHECKING:
    from vkcore.program.program import Program

_override: ContextVar[dict[str, Plugin] | None] = ContextVar("plugins", default=None)


@contextmanager
def only(plugins: Iterable[Plugin]) -> Iterator[None]:
    """Within the block, behave as if exactly these plugins were installed."""
    token = _override.set({plugin.name: plugin for plugin in plugins})
    try:
        yield
    finally:
        _override.reset(token)


def available() -> dict[str, Plugin]:
    override = _override.get()
    return installed() if override is None else override


def disabled_by_environment() -> list[str]:
    return os.environ.get("VKCORE_DISABLE", "").replace(",", " ").split()


def _names(argument: str, names: Iterable[str]) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [None]
    if not all(isinstance(name, str) for name in listed):
        raise VkcoreError(f"{argument}= takes a list of plugin names, not {names!r}.")
    return [normalize(plugin) + colon + feature for plugin, colon, feature in (str(n).partition(":") for n in listed)]


def for_compile(plugins: Iterable[str] | None, disable: Iterable[str]) -> Registry:
    found = available()
    wanted = list(found) if plugins is None else _names("plugins", plugins)
    disabled = _names("disable", disable)
    if unknown := sorted({*wanted, *(name.partition(":")[0] for name in disabled)} - set(found)):
        raise VkcoreError(f"No such plugin: {', '.join(unknown)}. Installed: {', '.join(found) or 'none'}.")
    features = [name for name in disabled if ":" in name]
    disabled += _names("VKCORE_DISABLE", disabled_by_environment())
    chosen = [found[name] for name in sorted(set(wanted) - set(disabled))]
    _require_working(chosen, "Uninstall it, pass disable=[{name!r}], or set VKCORE_DISABLE={name}.")
    registry = Registry(chosen, [name for name in disabled if ":" in name])
    for feature in features:
        plugin = feature.partition(":")[0]
        known = sorted(name for name in registry.features if name.startswith(f"{plugin}:"))
        if plugin in registry.plugins and feature not in known:
            raise VkcoreError(f"No such feature: {feature}. {plugin} has: {', '.join(known) or 'none'}.")
    return registry


def for_load(program: Program) -> Registry:
    """The registry of the plugins that run the program's ops. No other is imported, so no other can break it."""
    found = available()
    needed = [use.name for use in program.plugins if use.role == "needed"]
    if missing := [name for name in needed if name not in found]:
        raise VkcoreError(f"This program needs plugins that are not installed: {', '.join(missing)}. Install them.")
    chosen = [found[name] for name in needed]
    _require_working(chosen, "This program needs it: reinstall or upgrade {name}.")
    optional = {use.name for use in program.plugins if use.role == "optional"} - set(disabled_by_environment())
    chosen += [found[name] for name in sorted(optional & set(found)) if found[name].contents.state == "ok"]
    nodes = [node for method in program.compiled_methods for node in method.graph.nodes]
    return Registry(chosen, program.disabled, ops={node.op for node in nodes if node.place != "cpu"})


def _require_working(plugins: list[Plugin], cure: str) -> None:
    faults = [
        f"Plugin {plugin.name} is {plugin.contents.state}: {plugin.contents.problem}. {cure.format(name=plugin.name)}"
        for plugin in plugins
        if plugin.contents.state != "ok"
    ]
    if faults:
        raise VkcoreError("\n".join(faults))
