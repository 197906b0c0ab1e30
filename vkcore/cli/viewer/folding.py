"""Folds a graph's repeated layers, so that a picture shows each once."""

from dataclasses import dataclass, field
from typing import Any

from vkcore.program.graph import Node

_LONGEST_PERIOD = 6  # Layers of different kinds may alternate, in a cycle of at most this many.


@dataclass(eq=False)
class Fold:
    """A node that is drawn, and the nodes of other layers that it stands for."""

    node: Node
    scope: list[str]  # Its module's path, with a range in place of each folded layer number.
    members: list[Node] = field(default_factory=list)


def fold(nodes: list[Node]) -> list[Fold]:
    """Layers repeat if they are numbered children of one module, with the same ops at the same shapes."""
    folds = [Fold(node, node.scope.split("."), [node]) for node in nodes]
    for depth in reversed(range(max((len(item.scope) for item in folds), default=0))):
        families: dict[tuple[str, ...], dict[str, list[Fold]]] = {}
        shared = _shared(nodes, depth)
        for item in folds:
            if depth < len(item.scope) and item.scope[depth].isdecimal() and item.node not in shared:
                families.setdefault(tuple(item.scope[:depth]), {}).setdefault(item.scope[depth], []).append(item)
        for layers in families.values():
            _fold_family(list(layers.values()), depth)
        folds = [item for item in folds if item.members]
    return folds


def _shared(nodes: list[Node], depth: int) -> set[Node]:
    """The nodes that many layers read. Each carries the first layer's name, but is drawn outside all layers."""

    def layer(node: Node) -> tuple[str, ...]:
        return tuple(node.scope.split(".")[: depth + 1])

    shared: set[Node] = set()
    for node in reversed(nodes):
        users = {user for value in node.outputs for user in value.users}
        siblings = {layer(user) for user in users if layer(user)[:depth] == layer(node)[:depth]}
        if len(siblings) > 2 or (users and users <= shared):
            shared.add(node)
    return shared


def _fold_family(layers: list[list[Fold]], depth: int) -> None:
    # Partitioning may run one layer's ops in a different order from the next layer's.
    layers = [sorted(layer, key=lambda item: repr(_kind(item, depth))) for layer in layers]
    kinds = [[_kind(item, depth) for item in layer] for layer in layers]
    start = 0
    while start < len(layers):
        runs = [(period, _repeats(kinds, start, period)) for period in range(1, _LONGEST_PERIOD + 1)]
        period, count = max(runs, key=lambda run: run[0] * (run[1] - 1))
        for first in range(start, start + period) if count > 1 else ():
            for kept, *others in zip(*layers[first : start + period * count : period], strict=True):
                kept.scope[depth] += f"\u2013{others[-1].scope[depth]}"
                for other in others:
                    kept.members += other.members
                    other.members = []
        start += period * count


def _repeats(kinds: list[Any], start: int, period: int) -> int:
    unit, count = kinds[start : start + period], 1
    while kinds[start + count * period : start + (count + 1) * period] == unit:
        count += 1
    return count


def _kind(item: Fold, depth: int) -> tuple[Any, ...]:
    node = item.node
    types = [(value.dtype, value.shape) for value in node.outputs]
    return node.op, node.place, node.plugin, bool(node.norm), bool(node.epilogue), types, item.scope[depth + 1 :]
