"""Makes a Graph's values and nodes from the parts of an FX graph."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from vkcore.compiler.importer.sizes import Sizes
from vkcore.errors import VkcoreError
from vkcore.program.arrays import dtype_name, from_torch
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Graph, Node, Value

_SCALARS = {"bool": (bool, torch.SymBool), "int": (int, torch.SymInt), "float": (float, torch.SymFloat)}


def attribute_of(node: Any) -> Any:
    """The tensor or subgraph that a `get_attr` node names."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


class Builder:
    def __init__(self, ranges: dict[Any, Any]) -> None:
        """`ranges` holds the bounds of each symbol."""
        self.graph = Graph()
        self.sizes = Sizes(self.graph, ranges)
        self.imported: dict[Any, Any] = {}  # what each FX node became
        self._types: dict[int, tuple[str, Any, Any]] = {}  # by id: a fake tensor's dtype and shape, and the tensor

    def value(self, example: Any, name: str) -> Value:
        """A new value with the type of a fake tensor or of a number."""
        if example is None:
            return Value("float32", (0,), name)
        if isinstance(example, torch.Tensor):
            if id(example) not in self._types:
                if example.layout != torch.strided or dtype_name(example.dtype) not in NUMPY:
                    raise VkcoreError(f"{name} is a {example.layout} {example.dtype} tensor, which is not supported.")
                self._types[id(example)] = dtype_name(example.dtype), tuple(map(self.sizes.dim, example.shape)), example
            dtype_text, shape, _ = self._types[id(example)]
            return Value(dtype_text, shape, name)
        dtype = next((dtype for dtype, kinds in _SCALARS.items() if isinstance(example, kinds)), None)
        if dtype is None:
            raise VkcoreError(f"{name} is a {type(example).__name__}. Only tensors and real scalars are supported.")
        value = Value(dtype, name=name, is_scalar=True)
        if isinstance(example, torch.SymInt) and not example.node.expr.is_number:
            value.size = self.sizes.named(example.node.expr, example.node.hint)
        return value

    def arg(self, item: Any) -> Any:
        """An FX argument as a Node holds it."""
        if isinstance(item, torch.fx.Node):
            if item.op == "get_attr":
                return Value.constant(from_torch(attribute_of(item)), item.name)
            return self.imported[item]
        if isinstance(item, tuple | list):
            return tuple(map(self.arg, item))
        return int(item) if isinstance(item, np.integer) else item

    def number(self, item: Any) -> Any:
        """A size or a tuple of them, with scalars in place of the symbolic ones."""
        if isinstance(item, tuple):
            return tuple(map(self.number, item))
        number = self.sizes.compute(item.node.expr, item.node.hint) if isinstance(item, torch.SymInt) else item
        if number is None:
            raise VkcoreError(f"The size {item} cannot be computed from the inputs' sizes. Make them static.")
        return number

    def emit(self, op: str, args: tuple[Any, ...], output: Value) -> Value:
        return self.graph.append(Node(op, args, (output,))).output
