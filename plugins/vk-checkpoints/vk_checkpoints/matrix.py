"""A quantized matrix as it lies in a checkpoint, and its way from there into a packed weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vk_checkpoints.errors import damaged
from vkcore.plugin import PackedWeight

_BLOCK = 32
_CHUNK = 1 << 21  # weights
_ROW_MULTIPLE = 32  # Chunks start at multiples of this, so that no stored word is split between two.


@dataclass(frozen=True)
class Matrix:
    """Element `[i, j]` is `scales[i, g] * level`, where `g` is `groups[j]`.

    Its level is `table[code]` if there is a table, and otherwise `code - zeros[i, g]`.
    """

    name: str
    bits: int
    codes: Callable[[slice], np.ndarray]  # Reads these rows, as uint8.
    scales: np.ndarray
    groups: np.ndarray
    zeros: np.ndarray | int = 0
    table: np.ndarray | None = None
    experts: int = 0  # If not 0, the rows are those of this many matrices, one after another.

    def __post_init__(self) -> None:
        if not np.isfinite(self.scales).all():
            raise damaged(self.name, "has scales that are not finite")
        if self.groups.min() < 0 or self.groups.max() >= self.scales.shape[1]:
            raise damaged(self.name, "has columns in groups that have no scale")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.scales), len(self.groups)

    @property
    def columns(self) -> np.ndarray | None:
        """Where each column goes when they are sorted by group, or None if they are sorted already."""
        return np.argsort(self._order) if (np.diff(self.groups) < 0).any() else None

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(self.groups, kind="stable")

    @property
    def group_size(self) -> int:
        """The longest run of sorted columns that kernels can read and that lies in one group. 0 if there is none."""
        depth = len(self.groups)
        size = math.gcd(depth, *np.bincount(self.groups).tolist())
        return 0 if depth % _BLOCK or size % (_BLOCK // 2) else _BLOCK // 2 if size % _BLOCK else size

    def dequantize(self) -> np.ndarray:
        result = np.empty(self.shape, np.float32)
        for rows, codes in self._chunks():
            levels = (
                codes.astype(np.int16) - self._zeros(rows, self.groups) if self.table is None else self.table[codes]
            )
            result[rows] = self.scales[rows].astype(np.float32)[:, self.groups] * levels
        return result

    def packed_chunks(self, zero: int | None) -> Iterator[PackedWeight]:
        """`zero` is the zero point of every group, or None to store one for each."""
        bits = next(bits for bits in (4, 5, 6, 8) if bits >= self.bits)
        order, is_sorted = self._order, self.columns is None
        runs = self.groups[order][:: self.group_size]
        table = None if self.table is None else np.nan_to_num(self.table, posinf=0, neginf=0)
        for rows, codes in self._chunks():
            codes, scales = codes if is_sorted else codes.take(order, 1), self.scales[rows][:, runs]
            if zero is not None:
                yield PackedWeight.pack(codes, scales, bits=bits, zero=zero, table=table)
                continue
            # A product of a scale and a zero point may not fit the scale's type, so the two are kept apart.
            middle = 1 << bits - 1
            factors = (self._zeros(rows, runs).astype(np.int16) - middle).astype(np.int8)
            yield PackedWeight.pack(
                codes,
                scales,
                bits=bits,
                zero=middle,
                offsets=-scales,
                scale_factors=np.ones_like(factors),
                offset_factors=factors,
            )

    def _zeros(self, rows: slice, groups: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.zeros, self.scales.shape)[rows][:, groups]

    def _chunks(self) -> Iterator[tuple[slice, np.ndarray]]:
        count, depth = self.shape
        step = max(1, _CHUNK // depth // _ROW_MULTIPLE) * _ROW_MULTIPLE
        is_invalid = None if self.table is None or np.isfinite(self.table).all() else ~np.isfinite(self.table)
        for start in range(0, count, step):
            rows = slice(start, min(start + step, count))
            codes = self.codes(rows)
            if is_invalid is not None and any((codes == code).any() for code in np.flatnonzero(is_invalid).tolist()):
                raise damaged(self.name, "has weights that are not finite")
            yield rows, codes


def pack(matrices: Sequence[Matrix]) -> PackedWeight:
    """The rows of all the matrices, with their columns sorted by group."""
    ends = {int(end(matrix.zeros)) for matrix in matrices for end in (np.min, np.max)}
    zero = ends.pop() if len(ends) == 1 else None
    return PackedWeight.concatenate([chunk for matrix in matrices for chunk in matrix.packed_chunks(zero)])


def in_blocks(
    name: str, grid: np.ndarray, shape: Sequence[int], blocks: Sequence[Sequence[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Spreads a grid with an entry for each block of a matrix, or of each of a stack of matrices, over the rows.

    The blocks are the whole matrix, its rows, or have one of the sizes in `blocks`. The last may be cut short. Returns
    the entries of each row, and the entry that each column uses.
    """
    *stack, rows, depth = shape
    for height, width in ((rows, depth), (1, depth), *blocks):
        expected = (*stack, -(-rows // height), -(-depth // width))
        if expected in (grid.shape, grid.shape + (1,) * (len(shape) - grid.ndim)):
            spread = grid.reshape(expected) if height == 1 else grid.reshape(expected).repeat(height, -2)[..., :rows, :]
            return spread.reshape(-1, expected[-1]), np.arange(depth) // width
    raise damaged(name, f"has {list(grid.shape)} scales or zero points, which its quantization_config does not explain")
