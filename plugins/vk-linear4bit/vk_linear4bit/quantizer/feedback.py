"""Rounds a matrix so that its errors cancel for the inputs that it will meet, which is the method of GPTQ.

Columns are rounded one at a time, and each one's error is made up for by the columns that are still to come. The
scales are chosen beforehand, so the result has the same format as a weight that was rounded without data.
"""

from typing import Any, NamedTuple

import numpy as np

from vk_linear4bit.quantizer.rounding import quantize
from vk_linear4bit.quantizer.runs import ratio
from vk_linear4bit.quantizer.storage import scales_and_offsets
from vkcore.plugin import PackedWeight, to_torch

_BLOCKS = (512, 32)  # columns whose errors are passed on together, as one matrix product
_CHUNK = 1 << 23  # weights
_STRIP = 256  # rows or columns that are copied at once
_LEAST_SHRINKAGE = 0.01  # keeps the moments far enough from singular to factor them in float32
_SCARCITY = 2  # With this many inputs for each column, their correlations are trusted by half.
_FLOOR = 0.01  # of the median column's power


class Feedback(NamedTuple):
    """What rounding needs to know of a layer's inputs."""

    order: np.ndarray  # the column of each step. Steps are taken from last to first. The loudest is rounded first.
    carry: Any  # a triangular tensor: `carry[j, i]` times the error of step j is added to the column of step i
    importance: np.ndarray  # for each column, the cost of the part of its error that no later column makes up for

    @staticmethod
    def of(moments: Any, count: int) -> "Feedback":
        """`moments` is the sum of `outer(x, x)` over `count` inputs. It is overwritten."""
        import torch

        power = moments.diagonal().clone()
        # A column that the samples left silent may still be used by other inputs.
        power += _FLOOR * power[power > 0].median()
        size = power.sqrt()
        # Few samples show correlations that other inputs will not have, so those are trusted less.
        shrinkage = max(_LEAST_SHRINKAGE, _SCARCITY * len(power) / (count + _SCARCITY * len(power)))
        moments.div_(size).div_(size[:, None] / (1 - shrinkage)).fill_diagonal_(1)
        order = power.argsort(stable=True)
        # The matrix can take most of a gigabyte, so it is reordered and factored in place.
        for rows in moments.split(_STRIP):
            rows.copy_(rows[:, order])
        for columns in moments.split(_STRIP, 1):
            columns.copy_(columns[order])
        factor = torch.linalg.cholesky(moments.T, out=moments.T).mul_(size[order, None])
        pivots = factor.diagonal().clone()
        importance = torch.empty_like(pivots).index_copy_(0, order, (pivots / pivots.median()).square())
        return Feedback(order.numpy(), factor.div_(pivots), importance.numpy())


def quantize_with_feedback(weight: np.ndarray, bits: int, length: int, feedback: Feedback) -> PackedWeight:
    packed = quantize(weight, bits, length, feedback.importance)
    step = max(1, _CHUNK // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        codes = _Columns(weight[rows], packed.rows(rows), length, feedback).round()
        packed.codes[rows] = PackedWeight.pack(codes, np.ones((len(codes), 1), np.float16), bits=bits).codes
    return packed


class _Columns:
    """Some rows of a matrix while they are rounded. Each array has a row for each of their columns."""

    def __init__(self, rows: np.ndarray, packed: PackedWeight, length: int, feedback: Feedback) -> None:
        self._feedback, self._runs, self._top = feedback, feedback.order // length, (1 << packed.format.bits) - 1
        self._offsets, self._scales = np.ascontiguousarray(scales_and_offsets(packed).T)[::-1]
        self._inverses = ratio(1, self._scales)
        self._targets = to_torch(rows).T[to_torch(feedback.order)].float().contiguous()
        self._errors = self._targets.clone()  # each starts as the weight, and its level is then taken away
        self._codes = np.empty(self._targets.shape, np.uint8)

    def round(self) -> np.ndarray:
        """Returns the codes, in the shape of the rows."""
        self._round_steps(0, len(self._codes), _BLOCKS)
        return self._codes.T

    def _round_steps(self, start: int, end: int, blocks: tuple[int, ...]) -> None:
        if not blocks:
            return self._round_singly(start, end)
        for first in reversed(range(start, end, blocks[0])):
            last = min(first + blocks[0], end)
            self._targets[first:last].addmm_(self._feedback.carry[last:end, first:last].T, self._errors[last:end])
            self._round_steps(first, last, blocks[1:])

    def _round_singly(self, start: int, end: int) -> None:
        targets, errors, carry = self._targets.numpy(), self._errors.numpy(), self._feedback.carry.numpy()
        for step in reversed(range(start, end)):
            run = self._runs[step]
            # `einsum` uses no threads, which would compete with PyTorch's.
            target = targets[step] + np.einsum("i,ij->j", carry[step + 1 : end, step], errors[step + 1 : end])
            codes = np.rint((target - self._offsets[run]) * self._inverses[run]).clip(0, self._top)
            errors[step] -= codes * self._scales[run] + self._offsets[run]
            self._codes[self._feedback.order[step]] = codes
