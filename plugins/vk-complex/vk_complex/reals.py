"""Arithmetic on a graph's float32 tensors with Python's operators. Each operation adds a node."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from vkcore.plugin import Graph, Value


def is_absent(part: Any) -> bool:
    """The integer 0 is the imaginary part of a real operand, and adds no terms. Every other number is a float."""
    return type(part) is int


@dataclass(frozen=True, eq=False)
class Real:
    graph: Graph
    value: Value

    def apply(self, op: str, *args: Any, dtype: str = "float32") -> Real:
        """The elementwise ATen op on `args`, of which this is one."""
        shapes = [reversed(arg.value.shape) for arg in args if isinstance(arg, Real)]
        shape = [next((size for size in sizes if size != 1), 1) for sizes in zip_longest(*shapes, fillvalue=1)]
        values = [arg.value if isinstance(arg, Real) else arg for arg in args]
        result = self.value.like(shape=shape[::-1], dtype=dtype)
        return Real(self.graph, self.graph.add(f"aten.{op}" if "." in op else f"aten.{op}.default", values, result))

    def map(self, op: str, *others: Any) -> Real:
        return self.apply(op, self, *others)

    def test(self, op: str, *others: Any) -> Real:
        return self.apply(op, self, *others, dtype="bool")

    def choose(self, then: Real | float, otherwise: Real | float) -> Real:
        return self.apply("where.self", self, self.tensor(then), self.tensor(otherwise))

    def tensor(self, item: Real | float) -> Real:
        return item if isinstance(item, Real) else self.apply("scalar_tensor", item, "float32")

    def __add__(self, other: Real | float) -> Real:
        return self if is_absent(other) else self.map("add.Tensor", other, 1)

    def __sub__(self, other: Real | float) -> Real:
        return self if is_absent(other) else self.map("sub.Tensor", other, 1)

    def __rsub__(self, other: float) -> Real:
        return -self + other

    def __mul__(self, other: Real | float) -> Any:
        return 0 if is_absent(other) else self.map("mul.Tensor", other)

    def __truediv__(self, other: Real | float) -> Real:
        return self.map("div.Tensor", other)

    def __rtruediv__(self, other: float) -> Any:
        return 0 if is_absent(other) else self.tensor(other) / self

    def __neg__(self) -> Real:
        return self.map("neg")

    __radd__, __rmul__ = __add__, __mul__


def hypot(x: Real | float, y: Real | float) -> Any:
    if isinstance(x, Real):
        return x.map("abs") if is_absent(y) else x.map("hypot", x.tensor(y))
    return hypot(y, x) if isinstance(y, Real) else math.hypot(x, y)
