"""Packs a matrix whose weights already lie on a 4-bit grid, by finding that grid again."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vk_linear4bit.quantizer.runs import Grid, as_code_rows, as_runs, peaks
from vk_linear4bit.quantizer.storage import pack_in_chunks
from vkcore.plugin import PackedWeight

_BITS, _LEVELS, _ZERO = 4, 16, 8
_SAMPLED_ROWS = 16
# A scale's type, whether there are offsets, and the error allowed, as a part of a run's peak. Weights that were made
# in float32 arithmetic carry its rounding. The forms that lose nothing come first, and then the smaller ones.
_FORMS = (
    (np.float16, False, 0.0),
    (np.float16, True, 0.0),
    (np.float32, False, 2.0**-22),
    (np.float32, True, 2.0**-20),
)


def pack_losslessly(weight: np.ndarray, length: int) -> PackedWeight | None:
    """Returns None unless every run of `length` weights lies on sixteen evenly spaced levels."""
    sample = weight[:: -(-len(weight) // _SAMPLED_ROWS)]
    if np.count_nonzero(np.diff(np.sort(sample.astype(np.float32).reshape(-1, length))), axis=1).max() >= _LEVELS:
        return None
    for dtype, has_offsets, tolerance in _FORMS:
        pack = partial(_pack_rows, length=length, dtype=dtype, has_offsets=has_offsets, tolerance=tolerance)
        if packed := pack_in_chunks(weight, pack):
            return packed
    return None


def _pack_rows(rows: np.ndarray, length: int, dtype: type, has_offsets: bool, tolerance: float) -> PackedWeight | None:
    runs = as_runs(rows, length)
    low, high = runs.min(0), runs.max(0)
    found = Grid(np.zeros_like(low), np.zeros_like(low))
    left = np.arange(len(low))
    for span, first in _placements(has_offsets):
        part, peak = runs[:, left], peaks(low[left], high[left])
        with np.errstate(over="ignore", invalid="ignore"):  # a grid that overflows does not fit
            if has_offsets:
                scale = ((high[left] - low[left]) / span).astype(dtype).astype(np.float32)
                grid = Grid(scale, (low[left] - first * scale).astype(dtype).astype(np.float32))
            else:
                scale = (peak / -span).astype(dtype).astype(np.float32)
                grid = Grid(scale, scale * -_ZERO)
            fits = np.abs(grid.errors(part, grid.codes(part, _BITS))).max(0) <= tolerance * np.abs(peak)
        found.scale[left[fits]], found.offset[left[fits]] = grid.scale[fits], grid.offset[fits]
        if not len(left := left[~fits]):
            codes = as_code_rows(found.codes(runs, _BITS), rows.shape[1])
            terms: np.ndarray = np.array(found, dtype).reshape(2, len(rows), -1)
            if has_offsets:
                return PackedWeight.pack(codes, terms[0], bits=_BITS, offsets=terms[1])
            return PackedWeight.pack(codes, terms[0], bits=_BITS, zero=_ZERO)
    return None


def _placements(has_offsets: bool) -> Iterator[tuple[int, int]]:
    """The ways that a run may lie on its grid, likeliest first, since it need not use the outermost codes.

    With offsets, they are the steps from its least weight to its greatest, and the least one's code. Without, they
    are the steps from zero to its peak.
    """
    if has_offsets:
        return ((span, first) for span in range(_LEVELS - 1, 0, -1) for first in range(_LEVELS - span))
    return ((span, 0) for span in range(_ZERO, 0, -1))
