"""Describes a condition in terms of the model's inputs, since export's own messages name only its symbols."""

from typing import Any

from vk_asserts.checks import RELATIONS
from vkcore.plugin import Graph, Value

_SIGNS = RELATIONS | {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "and": "and", "or": "or"}
_MAX_DEPTH = 4


def spell(item: Any, graph: Graph, depth: int = 0, is_enclosed: bool = True) -> str:
    if not isinstance(item, Value):
        return repr(item)
    node = item.producer
    if node is None:
        return _source(item, graph)
    if not node.op.startswith("sym."):
        # This is an element of a tensor, so name the input or buffer that it comes from.
        while item.producer and item.producer.inputs:
            item = item.producer.inputs[0]
        return f"item({item.name})"
    if depth > _MAX_DEPTH:
        return "..."
    name = node.op.removeprefix("sym.")
    parts = [spell(arg, graph, depth + 1, is_enclosed=name in RELATIONS or name not in _SIGNS) for arg in node.args]
    if name not in _SIGNS:
        return f"{name}({', '.join(parts)})"
    text = f" {_SIGNS[name]} ".join(parts)
    return text if is_enclosed else f"({text})"


def _source(scalar: Value, graph: Graph) -> str:
    for value in graph.inputs if scalar.size else ():
        if value.size == scalar.size:
            return value.name
        if scalar.size in value.shape:
            return f"{value.name}.shape[{value.shape.index(scalar.size)}]"
    return scalar.name
