"""Chooses each run's scale and offset, so that the columns that matter most are rounded best."""

import math
from typing import Any, NamedTuple

import numpy as np

from vk_linear4bit.quantizer.runs import Grid, Rounding, as_code_rows, as_runs, chunks, dot, peaks, ratio, scratch
from vk_linear4bit.quantizer.threads import map_in_threads
from vkcore.plugin import PackedWeight

LARGEST = float(np.finfo(np.float16).max)
_MAX_IMPORTANCE = 100
_SAMPLED_ROWS = 2048
_FEWEST_ROWS = 32  # fewer say nothing about a column
_REFITS = 2
_TOLERATED_LOSS = 1.5  # how many times the error of plain rounding one row may have


def guess_importance(weight: np.ndarray) -> np.ndarray | None:
    """How much an error in each column costs, judged from the weights alone, or None if all cost the same.

    Training leaves small weights in the columns whose inputs are large, so the quietest columns matter most.
    """
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)]
    power = np.sum(list(map_in_threads(_column_power, [sample[rows] for rows in chunks(sample)])), 0)
    quietness = np.median(power) / np.maximum(power, 1e-20)
    # The columns of a random matrix differ by chance, and this is six standard deviations of that.
    if len(sample) < _FEWEST_ROWS or quietness.max() < math.exp(6 * math.sqrt(2 / len(sample))):
        return None
    return quietness.clip(1, math.sqrt(_MAX_IMPORTANCE)) ** 2


def _column_power(rows: np.ndarray) -> np.ndarray:
    """Each column's sum of squares, with the rows scaled to one size."""
    squares = scratch("work", rows.shape)
    squares[:] = rows
    np.square(squares, out=squares)
    return np.einsum("ij,i->j", squares, ratio(rows.shape[1], np.einsum("ij->i", squares)))


def round_symmetric(rows: np.ndarray, bits: int, length: int) -> PackedWeight:
    """Plain rounding with no offsets, which is enough at eight bits."""
    runs = as_runs(rows, length)
    grid = _plain_grid(runs.min(0), runs.max(0), bits)
    scales = grid.scale.astype(np.float16).reshape(len(rows), -1)
    codes = as_code_rows(grid.codes(runs, bits, out=runs), rows.shape[1])
    return PackedWeight.pack(codes, scales, bits=bits, zero=1 << bits - 1)


class Rounded(NamedTuple):
    weight: PackedWeight
    beats_plain: bool  # whether its squared error, with no regard to importance, is at most that of plain rounding


class Fit:
    """The best grid that was found for each run of some rows, before it is rounded to what a file can hold.

    It works in its thread's scratch memory, so a thread can use only its newest Fit.
    """

    def __init__(self, rows: np.ndarray, importance: np.ndarray | None, bits: int, length: int) -> None:
        self._count, self._depth, self._bits = len(rows), rows.shape[1], bits
        self._runs = runs = as_runs(rows, length)
        costs, totals = _costs_of_runs(importance, runs.shape)
        self._costs, low, high = costs, runs.min(0), runs.max(0)
        self._mean_cost = totals / length
        self._plain = _plain_grid(low, high, bits)
        self._mean = dot(costs, runs) / totals
        centered = np.subtract(runs, self._mean, out=scratch("work", runs.shape))
        grid = Grid((high - low) / ((1 << bits) - 1), low)
        for _ in range(_REFITS):  # a weighted least-squares line through the codes that the last grid gave
            codes = grid.codes(runs, bits, out=scratch("codes", runs.shape))
            self._mean_code = dot(costs, codes) / totals
            codes -= self._mean_code
            self._scale = ratio(dot(costs, codes, centered), dot(costs, codes, codes))
            grid = Grid(self._scale, self._offset_for(self._scale))

    def with_halves(self) -> Rounded:
        """A float16 scale and offset for each run. No run's errors cost more than those of plain rounding."""
        scale = _as_half(self._scale)
        grid, plain = Grid(scale, _as_half(self._offset_for(scale))), self._round(self._plain)
        grid = grid.where(self._round(grid).cost < plain.cost, self._plain)
        scales, offsets = (part.astype(np.float16).reshape(self._count, -1) for part in grid)
        return self._pack(self._round(grid), plain.error, scales, offsets=offsets)

    def with_factors(self, groups: int) -> Rounded | None:
        """Bytes for each run, under a float16 scale and offset for each of a row's groups.

        Returns None if that would hurt a row, as when one outlier leaves the other runs of its group no precision.
        """
        shape = self._count, groups, -1
        scales, scale_factors, scale = _factored(self._scale.reshape(shape))
        offsets, offset_factors, offset = _factored(self._offset_for(scale).reshape(shape))
        plain_error = self._least_plain_error()
        rounding = self._round(Grid(scale, offset))
        excess = rounding.cost - _TOLERATED_LOSS * self._mean_cost * plain_error
        if (excess.reshape(self._count, -1).sum(1) > 0).any():
            return None
        factors = {"scale_factors": scale_factors, "offset_factors": offset_factors}
        return self._pack(rounding, plain_error, scales, offsets=offsets, **factors)

    def _least_plain_error(self) -> np.ndarray:
        """What plain rounding's error would be if its grid had no ends, which is a little less and far cheaper."""
        step = self._plain.step
        places = np.multiply(self._runs, 1 / step, out=scratch("work", self._runs.shape))
        places -= np.rint(places, out=scratch("codes", places.shape))
        return dot(places, places) * step**2

    def _offset_for(self, scale: np.ndarray) -> np.ndarray:
        return self._mean - scale * self._mean_code

    def _round(self, grid: Grid) -> Rounding:
        return grid.round(self._runs, self._bits, self._costs)

    def _pack(self, rounding: Rounding, plain_error: np.ndarray, scales: np.ndarray, **others: Any) -> Rounded:
        weight = PackedWeight.pack(as_code_rows(rounding.codes, self._depth), scales, bits=self._bits, **others)
        return Rounded(weight, bool(rounding.error.sum() <= plain_error.sum()))


def _costs_of_runs(importance: np.ndarray | None, shape: tuple[int, ...]) -> tuple[np.ndarray | None, Any]:
    """The importance of each weight of the runs, and its sum over each run."""
    if importance is None:
        return None, shape[0]
    of_row, costs = np.ascontiguousarray(importance.reshape(-1, shape[0]).T), scratch("costs", shape)
    costs.reshape(shape[0], -1, of_row.shape[1])[:] = of_row[:, None]
    return costs, np.tile(of_row.sum(0), shape[1] // of_row.shape[1])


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
