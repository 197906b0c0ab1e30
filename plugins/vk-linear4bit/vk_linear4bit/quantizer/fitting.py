"""Chooses each run's scale and offset, so that the columns that matter most are rounded best."""

import math
from typing import Any, NamedTuple

import numpy as np

from vk_linear4bit.quantizer.runs import Grid, as_code_rows, as_runs, peaks, ratio
from vkcore.plugin import PackedWeight

LARGEST = float(np.finfo(np.float16).max)
_MAX_IMPORTANCE = 100
_SAMPLED_ROWS = 2048
_FEWEST_ROWS = 32  # fewer say nothing about a column
_REFITS = 2
_TOLERATED_LOSS = 1.5  # how many times the error of plain rounding one row may have


def guess_importance(weight: np.ndarray) -> np.ndarray:
    """How much an error in each column costs, judged from the weights alone.

    Training leaves small weights in the columns whose inputs are large, so the quietest columns matter most.
    """
    squares = np.square(weight[:: -(-len(weight) // _SAMPLED_ROWS)], dtype=np.float32)
    power = np.einsum("ij,i->j", squares, ratio(1, squares.mean(1)))
    quietness = np.median(power) / np.maximum(power, 1e-20)
    # The columns of a random matrix differ by chance, and this is six standard deviations of that.
    if len(squares) < _FEWEST_ROWS or quietness.max() < math.exp(6 * math.sqrt(2 / len(squares))):
        return np.ones_like(power)
    return quietness.clip(1, math.sqrt(_MAX_IMPORTANCE)) ** 2


def round_symmetric(rows: np.ndarray, bits: int, length: int) -> PackedWeight:
    """Plain rounding with no offsets, which is enough at eight bits."""
    runs = as_runs(rows, length)
    grid = _plain_grid(runs.min(0), runs.max(0), bits)
    scales = grid.scale.astype(np.float16).reshape(len(rows), -1)
    return PackedWeight.pack(as_code_rows(grid.codes(runs, bits), rows.shape[1]), scales, bits=bits, zero=1 << bits - 1)


class Rounded(NamedTuple):
    weight: PackedWeight
    beats_plain: bool  # whether its squared error, with no regard to importance, is at most that of plain rounding


class Fit:
    """The best grid that was found for each run of some rows, before it is rounded to what a file can hold."""

    def __init__(self, rows: np.ndarray, importance: np.ndarray, bits: int, length: int) -> None:
        self._count, self._depth, self._bits = len(rows), rows.shape[1], bits
        self._runs = runs = as_runs(rows, length)
        self._costs = costs = np.tile(as_runs(importance, length), len(rows))
        low, high, totals = runs.min(0), runs.max(0), costs.sum(0)
        self._plain = _plain_grid(low, high, bits)
        self._plain_squares = self._round(self._plain)[1]
        self._mean = _dot(costs, runs) / totals
        grid, centered = Grid((high - low) / ((1 << bits) - 1), low), (runs - self._mean) * costs
        for _ in range(_REFITS):  # a weighted least-squares line through the codes that the last grid gave
            codes = grid.codes(runs, bits)
            self._mean_code = _dot(costs, codes) / totals
            codes -= self._mean_code
            self._scale = ratio(_dot(centered, codes), _dot(costs, np.square(codes, out=codes)))
            grid = Grid(self._scale, self._offset_for(self._scale))

    def with_halves(self) -> Rounded:
        """A float16 scale and offset for each run. No run's errors cost more than those of plain rounding."""
        scale = _as_half(self._scale)
        grid = Grid(scale, _as_half(self._offset_for(scale)))
        grid = grid.where(_dot(self._costs, self._round(grid)[1] - self._plain_squares) < 0, self._plain)
        scales, offsets = (part.astype(np.float16).reshape(self._count, -1) for part in grid)
        return self._pack(*self._round(grid), scales, offsets=offsets)

    def with_factors(self, groups: int) -> Rounded | None:
        """Bytes for each run, under a float16 scale and offset for each of a row's groups.

        Returns None if that would hurt a row, as when one outlier leaves the other runs of its group no precision.
        """
        shape = self._count, groups, -1
        scales, scale_factors, scale = _factored(self._scale.reshape(shape))
        offsets, offset_factors, offset = _factored(self._offset_for(scale).reshape(shape))
        codes, squares = self._round(Grid(scale, offset))
        excess = _dot(self._costs, squares) - _TOLERATED_LOSS * _dot(self._costs, self._plain_squares)
        if (excess.reshape(self._count, -1).sum(1) > 0).any():
            return None
        return self._pack(
            codes, squares, scales, offsets=offsets, scale_factors=scale_factors, offset_factors=offset_factors
        )

    def _offset_for(self, scale: np.ndarray) -> np.ndarray:
        return self._mean - scale * self._mean_code

    def _round(self, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        """The codes, and the squares of their errors."""
        codes = grid.codes(self._runs, self._bits)
        errors = grid.errors(self._runs, codes)
        return codes, np.square(errors, out=errors)

    def _pack(self, codes: np.ndarray, squares: np.ndarray, scales: np.ndarray, **others: Any) -> Rounded:
        weight = PackedWeight.pack(as_code_rows(codes, self._depth), scales, bits=self._bits, **others)
        return Rounded(weight, bool(squares.sum() <= self._plain_squares.sum()))


def _dot(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each run."""
    return np.einsum("ij,ij->j", one, other)


def _plain_grid(low: np.ndarray, high: np.ndarray, bits: int) -> Grid:
    """The grid of GGUF's Q4_0: zero is a level, and code 0 is the weight furthest from it."""
    zero = 1 << bits - 1
    scale = _as_half(peaks(low, high) / -zero)
    return Grid(scale, scale * -zero)


def _as_half(numbers: np.ndarray) -> np.ndarray:
    return numbers.clip(-LARGEST, LARGEST).astype(np.float16).astype(np.float32)


def _factored(grouped: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Float16 units [rows, groups], int8 factors [rows, runs], and their products, which are near `grouped`.

    A unit has four significant bits and a factor has seven, so their product is itself a float16. That is why such
    weights can be given the format of `with_halves`, or be quantized again, without loss.
    """
    fraction, exponent = np.frexp(np.abs(grouped).max(2, keepdims=True) / 127)
    units = _as_half(np.ldexp(np.ceil(fraction * 16) / 16, exponent).clip(2.0**-24, 512))
    factors = np.rint(grouped / units).clip(-127, 127)
    return (
        units[..., 0].astype(np.float16),
        factors.astype(np.int8).reshape(len(grouped), -1),
        (factors * units).ravel(),
    )
