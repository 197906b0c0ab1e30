"""A tensor in the form `scale * levels[codes] + offset`, and the arithmetic that keeps that form."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from vkcore.plugin import PackedWeight, from_torch, to_torch

_BLOCK = 32
_BITS = (4, 5, 6, 8)
_MOST_LEVELS = 256


class Unfit(Exception):
    """A weight cannot be packed. The message says why."""


@dataclass(frozen=True)
class Coded:
    """`scale` and `offset` are float32, and broadcast against `codes`."""

    codes: np.ndarray
    levels: np.ndarray
    scale: np.ndarray
    offset: np.ndarray
    roundings: frozenset[str] = frozenset()  # The half types to which PyTorch rounds the tensor on its way.

    @staticmethod
    def of(codes: np.ndarray, levels: np.ndarray) -> Coded:
        return Coded(codes, levels.astype(np.float32), np.ones((), np.float32), np.zeros((), np.float32))

    @staticmethod
    def of_integers(array: np.ndarray) -> Coded:
        low, high = int(array.min()), int(array.max())
        if high - low >= _MOST_LEVELS:
            raise Unfit("its codes have more than 8 bits")
        return Coded.of(array.astype(np.uint8) - np.uint8(low % 256), np.arange(low, high + 1))

    @staticmethod
    def of_float8(array: np.ndarray) -> Coded:
        codes, levels = array.view(np.uint8), np.arange(256, dtype=np.uint8).view(array.dtype).astype(np.float32)
        if not np.isfinite(levels)[codes].all():
            raise Unfit("it has elements that are not finite")
        return Coded.of(codes, np.nan_to_num(levels, posinf=0, neginf=0))

    @staticmethod
    def joined(parts: Sequence[Coded], axis: int) -> Coded:
        def join(arrays: list[np.ndarray]) -> np.ndarray:
            if all(array.size == 1 and array.item() == arrays[0].item() for array in arrays):
                return arrays[0].reshape(())
            whole = [np.broadcast_to(array, part.codes.shape) for array, part in zip(arrays, parts, strict=True)]
            return np.concatenate(whole, axis)

        levels = np.unique(np.concatenate([part.levels for part in parts]))
        if len(levels) > _MOST_LEVELS:
            raise Unfit("its codes have more than 8 bits")
        codes = [np.searchsorted(levels, part.levels).astype(np.uint8)[part.codes] for part in parts]
        scale, offset = join([part.scale for part in parts]), join([part.offset for part in parts])
        roundings = frozenset().union(*(part.roundings for part in parts))
        return Coded(np.concatenate(codes, axis), levels, scale, offset, roundings)

    @property
    def is_bare(self) -> bool:
        """Whether each element is just its level."""
        return bool((self.scale == 1).all() and not self.offset.any())

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> Coded:
        def moved(array: np.ndarray) -> np.ndarray:
            return array.reshape(()) if array.size == 1 else _compact(move(np.broadcast_to(array, self.codes.shape)))

        return replace(self, codes=move(self.codes), scale=moved(self.scale), offset=moved(self.offset))

    def times(self, factor: np.ndarray) -> Coded:
        factor = _term(factor)
        return replace(
            self, scale=self.scale * factor, offset=self.offset * factor if self.offset.any() else self.offset
        )

    def over(self, divisor: np.ndarray) -> Coded:
        with np.errstate(divide="ignore", over="ignore"):
            return self.times(1 / divisor.astype(np.float64))

    def plus(self, term: np.ndarray) -> Coded:
        term = _term(term)
        if self.is_bare and term.size == 1:  # One zero point for the whole tensor needs no offsets.
            return replace(self, levels=self.levels + term.reshape(()))
        return replace(self, offset=self.offset + term)

    def rounded_to(self, dtype: str) -> Coded:
        is_exact = dtype not in ("float16", "bfloat16") or (self.is_bare and _narrowed(self.levels, dtype) is not None)
        return self if is_exact else replace(self, roundings=self.roundings | {dtype})

    def pack(self) -> PackedWeight:
        """The matrix, with the fewest bits, groups and bytes of scales that hold it."""
        rows, depth = self.codes.shape
        if depth % _BLOCK:
            raise Unfit(f"its rows are not a multiple of {_BLOCK} long")
        terms = [self.scale, self.offset] if self.offset.any() else [self.scale]
        size = math.gcd(*(_run_length(np.atleast_2d(term), depth) for term in terms))
        if size % (_BLOCK // 2):
            raise Unfit("its scales do not cover runs of 16 weights within a row")
        size = _BLOCK // 2 if size % _BLOCK else size
        floats = np.stack([np.broadcast_to(term, (rows, depth))[:, ::size] for term in terms])
        narrower = (_narrowed(floats, dtype) for dtype in ("float16", "bfloat16"))
        floats = next((array for array in narrower if array is not None), floats)
        offsets = floats[1] if len(floats) > 1 else None
        low, count = int(self.levels[0]), len(self.levels)
        bits = next(bits for bits in _BITS if count <= 1 << bits)
        if np.array_equal(self.levels, np.arange(low, low + count)):
            # Layers of one format can be fused, so the usual zero points come first.
            for zero in (1 << bits - 1, 0, -low):
                if 0 <= zero < 1 << bits and 0 <= low + zero <= (1 << bits) - count:
                    codes = self.codes + np.uint8(low + zero)
                    return PackedWeight.pack(codes, floats[0], bits=bits, zero=zero, offsets=offsets)
        table = np.pad(self.levels, (0, (1 << bits) - count))
        return PackedWeight.pack(self.codes, floats[0], bits=bits, table=table, offsets=offsets)


def _compact(array: np.ndarray) -> np.ndarray:
    """The array without the repeats that broadcasting made."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def _term(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        array = np.asarray(_compact(array), np.float32)
    if not np.isfinite(array).all():
        raise Unfit("it has elements that are not finite")
    return np.asarray(array.flat[0]) if (array == array.flat[0]).all() else array


def _run_length(matrix: np.ndarray, depth: int) -> int:
    """The longest divisor of `depth` for which each run of that many columns is constant."""
    changes = np.flatnonzero((matrix[:, 1:] != matrix[:, :-1]).any(0)) + 1
    return math.gcd(depth, *changes.tolist())


def _narrowed(array: np.ndarray, dtype: str) -> np.ndarray | None:
    """The floats in a narrower type, if it holds them exactly."""
    import torch

    wide = to_torch(array)
    narrow = wide.to(getattr(torch, dtype))
    return from_torch(narrow) if narrow.float().equal(wide) else None
