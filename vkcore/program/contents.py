"""Everything that a compiled model consists of, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from vkcore.program.graph import Graph
from vkcore.program.signature import Signature

DEFAULT_METHOD = "forward"


@dataclass(frozen=True)
class PluginUse:
    name: str
    version: str
    role: str  # "needed" to run, "optional" (it has other kernels for these ops), or "compile" only
    rewrites: int


class CompiledMethod(NamedTuple):
    """One way to call a program. Mutable buffers of the same name are one buffer, shared by all the methods."""

    name: str
    graph: Graph
    signature: Signature


@dataclass(eq=False, repr=False)
class Contents:
    """`graph`, `signature` and `name` describe the first method, which most programs have alone."""

    graph: Graph
    signature: Signature
    precision: str
    plugins: tuple[PluginUse, ...]
    disabled: tuple[str, ...]  # single features that were turned off, as "plugin:name"
    notes: tuple[str, ...]
    name: str = DEFAULT_METHOD
    other_methods: tuple[CompiledMethod, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def compiled_methods(self) -> tuple[CompiledMethod, ...]:
        return (CompiledMethod(self.name, self.graph, self.signature), *self.other_methods)
