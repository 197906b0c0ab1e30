"""The values of a graph that follow from its constants alone, and that the core has not folded."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vkcore.plugin import Dim, Graph, Value, from_torch, to_torch

CAST = "aten._to_copy.default"


def is_integer(value: Value) -> bool:
    return "int" in value.dtype


def is_float8(value: Value) -> bool:
    return value.dtype.startswith("float8")


def size_of(value: Value) -> int:
    """The number of elements of a value whose shape is static."""
    return math.prod(value.shape)  # type: ignore[arg-type, return-value]


class Constants:
    def __init__(self, graph: Graph) -> None:
        self._origins: dict[Value, Value | None] = {}
        for node in graph.nodes:
            if len(node.outputs) == 1 and node.op.startswith("aten.") and node.inputs:
                is_static = not node.output.is_scalar and not any(isinstance(size, Dim) for size in node.output.shape)
                if is_static and all(value in self for value in node.inputs) and not _is_random(node.op):
                    self._origins[node.output] = self.origin(max(node.inputs, key=self.code_count))

    def __contains__(self, value: Any) -> bool:
        return isinstance(value, Value) and (value.is_constant or value in self._origins)

    def origin(self, value: Any) -> Value | None:
        """The largest stored tensor of integers or float8 that the value is made from. Those would be its codes."""
        if value in self and value.is_constant:
            return value if is_integer(value) or is_float8(value) else None
        return self._origins.get(value)

    def code_count(self, value: Any) -> int:
        origin = self.origin(value)
        return 0 if origin is None or origin.data is None else origin.data.size

    def evaluate(self, item: Any) -> np.ndarray:
        """The elements of a number, or of a value that is `in` these constants."""
        return from_torch(_computed(item, {})) if isinstance(item, Value) else np.asarray(item)


def _op(name: str) -> Any:
    import torch

    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def _is_random(name: str) -> bool:
    import torch

    return torch.Tag.nondeterministic_seeded in _op(name).tags


def _computed(item: Any, done: dict[Value, Any]) -> Any:
    import torch

    if isinstance(item, tuple):
        return [_computed(part, done) for part in item]
    if not isinstance(item, Value):
        return item
    if item.data is not None:
        return to_torch(item.data).to(getattr(torch, item.dtype))
    if item not in done:
        assert item.producer
        args = {name: _computed(arg, done) for name, arg in item.producer.named.items()}
        if isinstance(args.get("dtype"), str):
            args["dtype"] = getattr(torch, args["dtype"])
        if "view" in item.producer.op or "strided" in item.producer.op:
            args["self"] = args["self"].contiguous()  # In a graph, a tensor has no strides of its own.
        op = _op(item.producer.op)
        positional = [args.pop(arg.name) for arg in op._schema.arguments if not arg.kwarg_only and arg.name in args]
        done[item] = op(*positional, **args)
    return done[item]
