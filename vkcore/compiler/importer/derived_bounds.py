"""Drops the bounds that export derives from its guess that no dynamic size is below 2.

From `pos + n <= 16` it derives, and asserts, `pos <= 14`. That would refuse one token at a cache's last position.
From `count == n`, where only running tells `count`, it derives `count >= 2`. That would refuse a size of 1.
"""

import operator
from typing import Any

from vkcore.program.graph import Graph, Node, Value

_GUESS = 2
_FUNCTIONS = {f"sym.{name}": getattr(operator, name) for name in ("add", "sub", "mul", "le", "lt", "ge", "gt")}
_OUTWARD = {"sym.le": 1, "sym.ge": -1}


def drop_derived_bounds(graph: Graph) -> None:
    """A bound is derived if another assert, which stays, turns false just past it when every size is 2."""
    asserts = [node for node in graph.find("aten._assert_scalar.default") if isinstance(node.source, Value)]
    bounds: list[Node] = []
    others: dict[Value, list[Value]] = {}  # by each number read from a tensor, the conditions that it is part of
    for node in asserts:
        condition = node.source
        leaves = _leaves(condition)
        if _states_the_guess(condition, graph):
            graph.remove(node)  # The model's own check of that would have left no node, since export takes it as true.
        elif any(leaf.producer is None for leaf in leaves):
            for leaf in leaves:
                others.setdefault(leaf, []).append(condition)
        elif (comparison := condition.made_by(*_OUTWARD)) and comparison["left"] in leaves:
            bounds += [node] * (type(comparison["right"]) is int)
    for node in bounds:
        comparison = node.source.producer
        number, bound = comparison["left"], comparison["right"]
        if any(
            _evaluate(other, number, bound) is True
            and _evaluate(other, number, bound + _OUTWARD[comparison.op]) is False
            for other in others.get(number, ())
        ):
            graph.remove(node)


def _states_the_guess(condition: Value, graph: Graph) -> bool:
    """Whether it is `size >= 2`, for a dynamic size of an input."""
    if not (comparison := condition.made_by("sym.ge")) or comparison["right"] != _GUESS:
        return False
    return isinstance(size := comparison["left"], Value) and size.producer is None and size not in graph.inputs


def _leaves(value: Value) -> set[Value]:
    leaves, seen, pending = set(), set(), [value]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if node := value.made_by(*_FUNCTIONS):
                pending += node.inputs
            else:
                leaves.add(value)
    return leaves


def _evaluate(item: Any, number: Value, at: int) -> Any:
    """`item` with `number` at that value and every size at the guess, or None if it depends on more."""
    if not isinstance(item, Value):
        return item
    if item is number or item.producer is None:
        return at if item is number else _GUESS
    if not (node := item.made_by(*_FUNCTIONS)):
        return None
    operands = [_evaluate(arg, number, at) for arg in node.args]
    return None if None in operands else _FUNCTIONS[node.op](*operands)
