"""Rewrites each float64 tensor as an int64 tensor of the same bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from vk_float64.kernel import FLOAT64
from vkcore.plugin import FLOATS, Emulation, Node, Value

CAST = "aten._to_copy.default"
_OPERATIONS = {
    **{f"aten.{name}.{kind}": name for name in ("add", "sub", "mul", "div") for kind in ("Tensor", "Scalar")},
    **{f"aten.{name}.default": name for name in ("sin", "cos")},
}
_FILLS = {"aten.full.default": "fill_value", "aten.full_like.default": "fill_value", "aten.scalar_tensor.default": "s"}


class Float64(Emulation):
    """It has no `split` or `join`, so a model that takes, returns or stores float64 computes that in PyTorch."""

    dtype = "float64"

    def split_array(self, array: np.ndarray) -> Sequence[np.ndarray]:
        return [array.view(np.int64)]

    def convert(self, value: Value) -> tuple[Value, ...]:
        return (self._emit("widen", value, None, value.like(dtype="int64")),)

    def compute(self, node: Node) -> tuple[Value, ...] | Value:
        if node.output.dtype == self.dtype:
            return (self._wide_result(node, node.output.like(dtype="int64")),)
        if node.output.dtype not in FLOATS:
            raise NotImplementedError
        if node.op not in (*_OPERATIONS, CAST, "aten.copy.default", "aten.slice_scatter.default"):
            raise NotImplementedError
        # PyTorch rounds to float32 first here too: in a cast to a half type, and for a 0-dim operand beside floats.
        args = {name: self._narrowed(arg) for name, arg in node.named.items()}
        return self.graph.add(node.op, args, node.output.like())

    def _emit(self, operation: str, left: Value, right: Value | None, result: Value) -> Value:
        return self.graph.add(FLOAT64, {"operation": operation, "left": left, "right": right}, result)

    def _narrowed(self, arg: Any) -> Any:
        if not isinstance(arg, Value) or arg.dtype != self.dtype:
            return arg
        if arg.data is not None and arg.is_constant:
            with np.errstate(over="ignore"):
                return Value.constant(arg.data.astype(np.float32), arg.name)
        return self._emit("narrow", self._bits(arg), None, arg.like(dtype="float32"))

    def _bits(self, arg: Any) -> Value:
        if isinstance(arg, int | float):
            return Value.constant(np.array(float(arg)).view(np.int64))
        if not isinstance(arg, Value) or arg.dtype == "float":
            raise NotImplementedError
        if arg.is_scalar:
            arg = self.graph.add("aten.scalar_tensor.default", [arg, "int64"], Value("int64"))
        return self.parts(arg)[0]

    def _wide_result(self, node: Node, result: Value) -> Value:
        op, named = node.op, node.named
        if op in _OPERATIONS and named.get("alpha", 1) == 1:
            other = self._bits(named["other"]) if "other" in named else None
            return self._emit(_OPERATIONS[op], self._bits(node.source), other, result)
        if op == CAST:
            return self._bits(node.source)
        if op == "aten.neg.default":
            return self._emit("mul", self._bits(-1), self._bits(node.source), result)
        if op == "aten.reciprocal.default":
            return self._emit("div", self._bits(1), self._bits(node.source), result)
        if op in ("aten.mm.default", "aten.bmm.default") and node.source.shape[-1] == 1:  # an outer product
            return self._emit("mul", self._bits(node.source), self._bits(node["mat2"]), result)
        if op in _FILLS and isinstance(number := named[_FILLS[op]], int | float):
            like = {"self": self._bits(named["self"])} if "self" in named else {}
            bits = int(np.float64(number).view(np.int64))
            return self.graph.add(op, named | like | {_FILLS[op]: bits, "dtype": "int64"}, result)
        if op == "aten.arange.start_step" and all(_is_whole(named[name]) for name in ("start", "end", "step")):
            return self._bits(self.graph.add(op, named | {"dtype": "int64"}, result))
        raise NotImplementedError


def _is_whole(number: Any) -> bool:
    return number.dtype == "int" if isinstance(number, Value) else type(number) is int
