"""Arithmetic on runs: the neighbours in a row of a matrix that share a scale.

An array of runs is float32 [length, count], with a run in each column, since NumPy is fastest along the last axis.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_CHUNK = 1 << 18  # weights; the arrays stay in the processor's cache, yet threads seldom wait for the interpreter


class Grid(NamedTuple):
    """The levels of each run, which are `scale * code + offset`."""

    scale: np.ndarray
    offset: np.ndarray

    def codes(self, runs: np.ndarray, bits: int) -> np.ndarray:
        """The code of the nearest level to each weight, as a float."""
        codes = runs - self.offset
        codes *= ratio(1, self.scale)
        return np.rint(codes, out=codes).clip(0, (1 << bits) - 1, out=codes)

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


def as_runs(rows: np.ndarray, length: int) -> np.ndarray:
    return np.ascontiguousarray(rows.astype(np.float32, copy=False).reshape(-1, length).T)


def as_code_rows(codes: np.ndarray, depth: int) -> np.ndarray:
    return codes.astype(np.uint8).T.reshape(-1, depth)


def peaks(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whichever end of each run is further from zero."""
    return np.where(high > -low, high, low)


def ratio(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or zero where the denominator is too near zero."""
    return np.divide(numerator, denominator, out=np.zeros_like(denominator), where=np.abs(denominator) > 1e-30)
