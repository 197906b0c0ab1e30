"""A compiled model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from vkcore.program.graph import Graph
from vkcore.program.report import Report
from vkcore.program.signature import Signature


@dataclass(frozen=True)
class PluginUse:
    name: str
    version: str
    role: str  # "needed" to run, "optional" (it has other kernels for these ops), or "compile" only
    rewrites: int


@dataclass(eq=False, repr=False)
class Program:
    """What `vkcore.compile` returns and `vkcore.load` runs. `report` and `save` are its public members."""

    graph: Graph
    signature: Signature
    precision: str
    plugins: tuple[PluginUse, ...]
    disabled: tuple[str, ...]  # single features, as "plugin:name"
    notes: tuple[str, ...]
    near_misses: dict[str, str] = field(default_factory=dict)  # not saved
    is_from_file: bool = False  # and so not trusted

    @cached_property
    def report(self) -> Report:
        """What runs where, and why."""
        rewrites = {plugin.name: plugin.rewrites for plugin in self.plugins if plugin.rewrites}
        return Report.of(self.graph, rewrites, self.notes, self.near_misses, has_plugins=bool(self.plugins))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vkp` file. If that fails, a file already at `path` is left whole."""
        from vkcore.program.container import save

        save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        from vkcore.program.container import from_bytes, to_bytes

        return from_bytes, (to_bytes(self),), {"is_from_file": self.is_from_file}
