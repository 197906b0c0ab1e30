"""What the compiler hands to passes and patterns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vkcore.program.graph import Graph, Node, Value
from vkcore.registry.records import OpImpl
from vkcore.registry.registry import Registry


@dataclass
class PassContext:
    precision: str
    options: Mapping[str, Any]  # every declared option, given or default
    _registry: Registry
    _notes: list[str] = field(default_factory=list)

    def impl(self, node: Node) -> OpImpl | None:
        """The kernel that would run `node` on any device, or None. The node need not be in the graph yet."""
        choice = self._registry.choose(node)
        return choice.impl if isinstance(choice.impl, OpImpl) else None

    def refusal(self, node: Node) -> str | None:
        """Why no plugin takes `node`, or None if one does."""
        return None if node.op in self._registry.ephemeral else self._registry.choose(node).reason or None

    def note(self, text: str) -> None:
        """Add a line to the report."""
        if text not in self._notes:
            self._notes.append(text)


@dataclass(frozen=True)
class Match:
    """Where a pattern was found. `match["x"]` is the Value or literal that its parameter `x` stands for there."""

    graph: Graph
    arguments: Mapping[str, Any]
    output: Value

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments[parameter]

    def emit(self, op: str, args: Iterable[Any]) -> Value:
        """Add a node whose result has the type of the matched one."""
        return self.graph.add(op, args, self.output.like())
