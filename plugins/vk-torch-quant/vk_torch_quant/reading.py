"""Reads the ops that make a float weight out of codes, without ever making that weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vk_torch_quant.coded import Coded, Unfit
from vk_torch_quant.constants import CAST, Constants, is_float8, is_integer, size_of
from vkcore.plugin import Node, Value

_ADD, _SUB = ("aten.add.Tensor", "aten.add.Scalar"), ("aten.sub.Tensor", "aten.sub.Scalar")
MUL, DIV = ("aten.mul.Tensor", "aten.mul.Scalar"), ("aten.div.Tensor", "aten.div.Scalar")
_WIDE_INTEGERS = ("int16", "int32", "int64")
_SMALL = 1 << 14  # The sum of two integers below this wraps around in none of those types.


@dataclass
class Reader:
    constants: Constants
    reshapes: frozenset[str]

    def read(self, value: Value) -> Coded:
        """Raises Unfit if the value is not made of codes, scales and offsets."""
        if is_float8(value):
            return Coded.of_float8(self.constants.evaluate(value))
        node = value.producer
        if node and (move := self._move(node)):
            return self.read(node.source).rearranged(move)
        if is_integer(value):
            return (node and self._shifted_integers(node)) or Coded.of_integers(self.constants.evaluate(value))
        if node is None:
            raise Unfit("a part of it is stored as floats")
        return self._floats(node).rounded_to(value.dtype)

    def _move(self, node: Node) -> Callable[[np.ndarray], np.ndarray] | None:
        """What the node does to an array, if it only picks and rearranges elements."""
        if node.op in self.reshapes:
            return lambda array: array.reshape(node.output.shape)  # type: ignore[arg-type]
        if node.op == "aten.permute.default":
            return lambda array: array.transpose(node["dims"])
        if node.op == "aten.slice.Tensor":
            cut = slice(node["start"], node["end"], node["step"])
            return lambda array: array[(slice(None),) * (node["dim"] % array.ndim) + (cut,)]
        if node.op == "aten.select.int":
            return lambda array: array[(slice(None),) * (node["dim"] % array.ndim) + (node["index"],)]
        return None

    def _shifted_integers(self, node: Node) -> Coded | None:
        """Integer codes less a zero point for each group, which together may span more than 8 bits."""
        if node.output.dtype not in _WIDE_INTEGERS:
            return None
        if node.op == CAST and is_integer(node.source):
            result = self.read(node.source)
        elif node.op in _ADD + _SUB and np.size(self.constants.evaluate(node["other"])) < size_of(node.output):
            if not is_integer(node.source) or node.source.shape != node.output.shape:
                return None
            result = self._arithmetic(node, node.source, node["other"])
        else:
            return None
        return result if max(np.abs(result.levels).max(), np.abs(result.offset).max()) < _SMALL else None

    def _floats(self, node: Node) -> Coded:
        if node.op == CAST:
            return self.read(node.source)
        if node.op == "aten.neg.default":
            return self.read(node.source).times(np.array(-1))
        if node.op == "aten.cat.default":
            return Coded.joined([self.read(part) for part in node["tensors"] if 0 not in part.shape], node["dim"])
        if node.op in ("aten.index.Tensor", "aten.index_select.default") and node.source.rank == 1:
            return self._looked_up(node.source, node["index"] if "select" in node.op else node["indices"][0])
        if node.op in _ADD + _SUB + MUL + DIV:
            # Scales may be made of codes too, but of fewer.
            coded, other = sorted((node["self"], node["other"]), key=self.constants.code_count, reverse=True)
            if coded.shape == node.output.shape and (node.op not in DIV or coded is node["self"]):
                return self._arithmetic(node, coded, other)
        raise Unfit(f"{node.op} is applied to its codes")

    def _looked_up(self, table: Value, index: Value) -> Coded:
        if not is_integer(index):
            raise Unfit("it is picked with a mask")
        indices, levels = Coded.of_integers(self.constants.evaluate(index)), self.constants.evaluate(table)
        if indices.levels[0] < -len(levels) or indices.levels[-1] >= len(levels):
            raise Unfit("it has codes that its table lacks")
        levels = levels[indices.levels.astype(np.int64)].astype(np.float32)
        if not np.isfinite(levels).all():
            raise Unfit("it has elements that are not finite")
        return replace(indices, levels=levels)

    def _arithmetic(self, node: Node, coded: Value, other: Value | float) -> Coded:
        result, operand = self.read(coded), self.constants.evaluate(other)
        if node.op in MUL + DIV:
            return result.times(operand) if node.op in MUL else result.over(operand)
        weight = np.float32(-node["alpha"] if node.op in _SUB else node["alpha"])
        if coded is node["self"]:
            return result.plus(operand.astype(np.float32) * weight)
        return result.times(np.asarray(weight)).plus(operand)
