"""Traces a pattern's function into a Graph. It takes milliseconds, where an export would take a second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from vkcore.compiler.canonical import canonicalize
from vkcore.compiler.capture.decompositions import Table
from vkcore.compiler.importer.importer import schema_args
from vkcore.program.arrays import dtype_name, from_torch
from vkcore.program.graph import Graph, Node, Value


class TensorType(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "float32"


def trace_pattern(function: Callable[..., Any], args: tuple[Any, ...], table: Table) -> tuple[list[Any], Value]:
    """The function's arguments, with a Value for each TensorType, and its result."""
    recorder = _Recorder(table)
    # In inference mode composite ops reach the recorder whole, so those that plugins implement can be kept.
    with torch.inference_mode(), torch.device("meta"):
        examples = [
            torch.empty(arg.shape, dtype=getattr(torch, arg.dtype)) if isinstance(arg, TensorType) else arg
            for arg in args
        ]
        inputs = [recorder.define(item) if isinstance(item, torch.Tensor) else item for item in examples]
        with recorder:
            result = function(*examples)
    if not isinstance(result, torch.Tensor):
        raise TypeError("a pattern's function must return one tensor")
    recorder.graph.outputs = [recorder.value(result)]
    canonicalize(recorder.graph)
    return inputs, recorder.graph.outputs[0]


class _Recorder(TorchDispatchMode):
    def __init__(self, table: Table) -> None:
        super().__init__()
        self.graph, self.table = Graph(), table
        self.values: dict[int, tuple[Value, torch.Tensor]] = {}  # Keeping each tensor alive keeps its id unique.

    def define(self, tensor: torch.Tensor) -> Value:
        self.values[id(tensor)] = Value(dtype_name(tensor.dtype), tuple(tensor.shape)), tensor
        return self.values[id(tensor)][0]

    def value(self, item: Any) -> Any:
        if isinstance(item, tuple | list):
            return tuple(map(self.value, item))
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in self.values and item.is_meta:
            raise TypeError("a pattern's function cannot make a tensor from data: take it as a parameter")
        return self.values[id(item)][0] if id(item) in self.values else Value.constant(from_torch(item))

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            raise TypeError(f"a pattern's function cannot work in place ({op})")
        # Export always decomposes an op that may return a view, whatever its table says, so this does too.
        may_alias = (
            any(item.alias_info for item in op._schema.arguments) or torch.Tag.maybe_aliasing_or_mutating in op.tags
        )
        for decompose in (self.table.get(op), op.decompose if may_alias else None):
            if decompose:
                with self:
                    result = decompose(*args, **kwargs)
                if result is not NotImplemented:
                    return result
        node_args = self.value(schema_args(op, args, kwargs))
        result = op(*args, **kwargs)
        self.graph.append(Node(str(op), node_args, tuple(map(self.define, pytree.tree_leaves(result)))))
        return result
