"""Arithmetic on runs: the neighbours in a row of a matrix that share a scale.

An array of runs is float32 [length, count], with a run in each column, since NumPy is fastest along the last axis.
"""

import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_CHUNK = 1 << 19  # weights; the arrays stay in the processor's cache, yet threads seldom wait for the interpreter
_TILE = 4096  # runs that are transposed at once
_LEAST_STEP = 1e-10  # far below any float16, yet the square of a weight over it fits float32
_scratch = threading.local()


class Rounding(NamedTuple):
    codes: np.ndarray
    error: np.ndarray  # each run's sum of squared errors
    cost: np.ndarray  # the same, with each error weighted by its column's importance


class Grid(NamedTuple):
    """The levels of each run, which are `scale * code + offset`."""

    scale: np.ndarray
    offset: np.ndarray

    def codes(self, runs: np.ndarray, bits: int, out: np.ndarray | None = None) -> np.ndarray:
        """The code of the nearest level to each weight, as a float."""
        codes = np.subtract(runs, self.offset, out=out)
        codes *= ratio(1, self.scale)
        return _nearest(codes, bits, codes)

    def round(self, runs: np.ndarray, bits: int, costs: np.ndarray | None) -> "Rounding":
        """For scales that a float16 holds. The codes last until this thread rounds again."""
        step = self.step
        places = np.subtract(runs, self.offset, out=scratch("work", runs.shape))
        places *= 1 / step
        codes = _nearest(places, bits, scratch("codes", runs.shape))
        places -= codes
        error = dot(places, places) * step**2
        return Rounding(codes, error, error if costs is None else dot(costs, places, places) * step**2)

    @property
    def step(self) -> np.ndarray:
        """The scale, made safe to divide by."""
        return np.where(self.scale == 0, np.float32(_LEAST_STEP), self.scale)

    def errors(self, runs: np.ndarray, codes: np.ndarray) -> np.ndarray:
        errors = codes * self.scale
        errors += self.offset
        errors -= runs
        return errors

    def where(self, condition: np.ndarray, other: "Grid") -> "Grid":
        return Grid(np.where(condition, self.scale, other.scale), np.where(condition, self.offset, other.offset))


def chunks(weight: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK // weight.shape[1])
    return (slice(start, start + step) for start in range(0, len(weight), step))


def scratch(name: str, shape: tuple[int, ...], dtype: type = np.float32) -> np.ndarray:
    """Memory that this thread gets again whenever it asks for `name`.

    Fresh pages cost more than the arithmetic that is done in them, and threads queue for them in the kernel.
    """
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    if len(held := vars(_scratch).get(name, ())) < size:
        held = vars(_scratch)[name] = np.empty(size, np.uint8)
    return held[:size].view(dtype).reshape(shape)


def as_runs(rows: np.ndarray, length: int) -> np.ndarray:
    """The result lasts until this thread calls again."""
    source = rows.reshape(-1, length)
    runs = scratch("runs", source.shape[::-1])
    for start in range(0, len(source), _TILE):
        runs[:, start : start + _TILE] = source[start : start + _TILE].T
    return runs


def as_code_rows(codes: np.ndarray, depth: int) -> np.ndarray:
    """The result lasts until this thread calls again."""
    length, count = codes.shape
    # NumPy moves a word as fast as a byte, so each four codes are joined before they are transposed.
    wide = scratch("work", codes.shape, np.int32)
    wide[:] = codes
    wide = wide.reshape(-1, 4, count)
    words = wide[:, 0]
    for byte in range(1, 4):
        words |= np.left_shift(wide[:, byte], 8 * byte, out=wide[:, byte])
    rows = scratch("rows", (count, length // 4), np.int32)
    rows[:] = words.T
    return rows.view(np.uint8).reshape(-1, depth)


def dot(*factors: np.ndarray | None) -> np.ndarray:
    """For each run, the sum of the factors' product. A factor of None counts as ones."""
    given = [factor for factor in factors if factor is not None]
    return np.einsum(",".join(["ij"] * len(given)) + "->j", *given)


def peaks(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whichever end of each run is further from zero."""
    return np.where(high > -low, high, low)


def ratio(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or zero where the denominator is too near zero."""
    return numerator / np.where(np.abs(denominator) > 1e-30, denominator, np.float32(np.inf))


def _nearest(places: np.ndarray, bits: int, out: np.ndarray) -> np.ndarray:
    return np.rint(places, out=out).clip(np.float32(0), np.float32((1 << bits) - 1), out=out)
