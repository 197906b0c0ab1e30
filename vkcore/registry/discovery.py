"""Finds installed plugins and calls their hooks. A plugin's failure is recorded, never raised."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import importlib_metadata
import pluggy

from vkcore import hookspecs
from vkcore.errors import first_line
from vkcore.records import Decomposition, Ephemeral, HostOp, OpImpl, OpSchema, Pass, Pattern, Refusal, ResizeFn

_HOOKS: dict[str, tuple[type, ...]] = {
    "vk_partition_support": (Decomposition, Ephemeral, Refusal),
    "vk_pattern": (Pattern,),
    "vk_pass": (Pass,),
    "vk_op_impl": (OpImpl, HostOp, OpSchema),
    "vk_resize_fn": (ResizeFn,),
}


def normalize(name: str) -> str:
    """A distribution's name as pip compares it."""
    return re.sub(r"[-_.]+", "-", name).lower()


@dataclass(frozen=True)
class Contents:
    state: str  # One of "ok", "broken", "incompatible" or "duplicate".
    problem: str = ""
    records: tuple[Any, ...] = ()


@dataclass(eq=False)
class Plugin:
    name: str
    version: str
    # Each returns the object that holds the hooks. There is more than one only if the plugin is installed twice.
    loaders: list[Callable[[], Any]]
    package: str = ""  # The top-level Python package of an installed plugin.

    @cached_property
    def contents(self) -> Contents:
        """The plugin's records, or what is wrong with it. The first use imports the plugin."""
        if len(self.loaders) > 1:
            return Contents("duplicate", f"it is installed or declared {len(self.loaders)} times")
        try:
            module = self.loaders[0]()
            needed = getattr(module, "VKCORE_API", 1)
            if not 1 <= needed <= hookspecs.PLUGIN_API:
                problem = f"it needs plugin API {needed}, and this vkcore offers {hookspecs.PLUGIN_API}"
                return Contents("incompatible", problem)
            return Contents("ok", records=_call_hooks(module))
        except (Exception, SystemExit) as error:
            return Contents("broken", f"{type(error).__name__}: {first_line(error)}")


def _call_hooks(module: Any) -> tuple[Any, ...]:
    manager = pluggy.PluginManager("vkcore")
    manager.add_hookspecs(hookspecs)
    manager.register(module)
    manager.check_pending()
    records = []
    for hook, kinds in _HOOKS.items():
        for result in getattr(manager.hook, hook)():
            for record in [result] if isinstance(result, kinds) else result:
                if not isinstance(record, kinds):
                    expected = " or ".join(kind.__name__ for kind in kinds)
                    raise TypeError(f"{hook} returned a {type(record).__name__}, not a {expected}")
                records.append(record)
    return tuple(records)


def installed() -> dict[str, Plugin]:
    """Every plugin in the entry-point group `vkcore`, by name, not yet imported."""
    found: dict[str, Plugin] = {}
    for entry in importlib_metadata.entry_points(group="vkcore"):
        assert entry.dist is not None
        metadata = entry.dist.metadata
        name = normalize(metadata["Name"])
        package = entry.module.partition(".")[0]
        found.setdefault(name, Plugin(name, metadata["Version"], [], package)).loaders.append(entry.load)
    return dict(sorted(found.items()))
