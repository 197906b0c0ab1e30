"""Limits on the size of a tensor's elements that hold for every input. They decide what may be stored as float16."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkcore.kernel.formula import Steps
from vkcore.program import spill
from vkcore.program.arrays import to_torch
from vkcore.program.graph import Node, Value
from vkcore.program.packed_weight import PackedWeight

_CHUNK = 1 << 21  # weights
_AT_MOST_ONE = frozenset({"sin", "cos", "tanh", "sigmoid", "erf", "eq", "ne", "lt", "le"})
_NO_LARGER = frozenset({"copy", "neg", "abs", "trunc", "gelu", "fmod"})


@dataclass(frozen=True, eq=False)
class Bound:
    """No element is larger in magnitude than `peak`. The default knows nothing.

    A row is the last axis. Each row is `gains` times a vector whose root mean square is at most `rms`. After a norm
    that says far more than `peak` does, because only a few elements can be near the peak at once.
    """

    peak: float = math.inf
    rms: float = math.inf
    gains: np.ndarray | None = None

    @staticmethod
    def of_norm(x: Value, weight: Value | None) -> Bound:
        """The bound of rows of `x` that were scaled to a root mean square of 1, and then multiplied by `weight`."""
        width = x.shape[-1] if x.rank else None
        if not isinstance(width, int) or not width or not (weight is None or weight.is_constant):
            return Bound()
        gains = np.abs(np.broadcast_to(weight.data, width), dtype=np.float32) if weight else np.ones(width, np.float32)  # type: ignore[arg-type]
        return Bound(math.sqrt(width) * float(gains.max()), 1, gains)

    @property
    def row_rms(self) -> float:
        """A limit on the root mean square of a row itself."""
        return min(self.peak, self.rms * (1 if self.gains is None else float(self.gains.max())))

    def __add__(self, other: Bound) -> Bound:
        return Bound(self.peak + other.peak, self.row_rms + other.row_rms)

    def __mul__(self, other: Bound) -> Bound:
        if math.inf in (self.peak, other.peak):
            return Bound()
        return Bound(self.peak * other.peak, min(self.row_rms * other.peak, self.peak * other.row_rms))

    def projected(self, weight: Value | PackedWeight | None) -> Bound:
        """The bound of `x @ weight.T`, where this is the bound of x. It follows from the Cauchy-Schwarz inequality."""
        matrix = weight.data if isinstance(weight, Value) and weight.is_constant else weight
        if self.peak == math.inf or not isinstance(matrix, np.ndarray | PackedWeight) or len(matrix.shape) != 2:
            return Bound()
        count, depth = matrix.shape
        gains, rms = self.gains, self.rms
        if gains is None or len(gains) != depth:
            gains, rms = np.ones(depth, np.float32), self.row_rms
        largest, step = 0.0, max(1, _CHUNK // max(depth, 1))
        for start in range(0, count if depth else 0, step):
            largest = max(largest, _largest_square(matrix, slice(start, start + step), gains**2))
        spill.release(matrix.scales if isinstance(matrix, PackedWeight) else matrix)
        return Bound(rms * math.sqrt(depth * largest))


BoundRule = Callable[[Node, Callable[[Any], Bound]], Bound]


def _largest_square(matrix: np.ndarray | PackedWeight, rows: slice, factors: np.ndarray) -> float:
    """A limit on the sum of `factors` times the squares of any of these rows."""
    if isinstance(matrix, PackedWeight):
        sizes = to_torch(matrix.rows(rows).peaks())
        factors = factors.reshape(sizes.shape[1], -1).sum(1)
    else:
        sizes = to_torch(matrix[rows]).float()
    return float((sizes.square() @ to_torch(factors)).nan_to_num(math.inf, math.inf).max())


def of_formula(steps: Steps, inputs: Sequence[Callable[[], Bound]]) -> Bound:
    """The bound of an elementwise formula. An input's bound is asked for only if the result depends on it."""
    done: dict[int, Bound] = {}

    def bound(operand: int | float) -> Bound:
        if isinstance(operand, float):
            return Bound(abs(operand) if math.isfinite(operand) else math.inf)
        if operand not in done:
            done[operand] = inputs[~operand]() if operand < 0 else of_step(*steps[operand])
        return done[operand]

    def of_step(instruction: str, _rounding: str, *operands: int | float) -> Bound:
        if instruction in _AT_MOST_ONE:
            return Bound(1)
        if instruction in _NO_LARGER:
            return bound(operands[0])
        if instruction in ("add", "sub", "min", "max", "select"):
            return bound(operands[-2]) + bound(operands[-1])
        if instruction == "mul":
            return bound(operands[0]) * bound(operands[1])
        if instruction == "div" and isinstance(operands[1], float) and operands[1]:
            return bound(operands[0]) * bound(1 / operands[1])
        return Bound()

    return bound(len(steps) - 1)
