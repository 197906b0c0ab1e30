"""Turns the blocks of each GGML type into a PackedWeight, without loss.

Each reader takes bytes [blocks, bytes of a block], and returns arguments of `PackedWeight.pack` with a row a block.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from vkcore.plugin import PackedWeight

Parts = dict[str, Any]


def pack_rows(rows: np.ndarray, kind: Type, column_runs: np.ndarray | None = None) -> PackedWeight:
    """`rows` holds the bytes of a matrix as the file does, with a row for each of its rows.

    `column_runs` cuts the columns into as many equal runs as it has items, and gives their new order.
    """
    parts = READERS[kind](rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    parts |= {name: part.reshape(len(rows), -1) for name, part in parts.items() if isinstance(part, np.ndarray)}
    if column_runs is not None:
        parts |= {name: moved_runs(part, column_runs) for name, part in parts.items() if isinstance(part, np.ndarray)}
    return PackedWeight.pack(**parts)


def moved_runs(matrix: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Reorders equal runs of columns. A scale whose weights lie in several runs is first repeated for each."""
    matrix = matrix.repeat(len(order) // math.gcd(len(order), matrix.shape[1]), 1)
    return matrix.reshape(len(matrix), len(order), -1).take(order, 1).reshape(matrix.shape)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Splits bytes into fields. Each `run` bytes give their lowest fields first, then their next lowest, and so on."""
    runs = np.ascontiguousarray(data).reshape(-1, run)
    if run == 1 and bits == 1:
        return np.unpackbits(runs.reshape(-1), bitorder="little").reshape(len(data), -1)
    # Whole runs are moved as single items, since NumPy is slow on short rows.
    fields = np.empty((len(runs), 8 // bits), f"V{run}")
    for index in range(8 // bits):
        fields[:, index] = (runs >> index * bits & (1 << bits) - 1).view(fields.dtype)[:, 0]
    return fields.view(np.uint8).reshape(len(data), -1)


def _half(blocks: np.ndarray, start: int) -> np.ndarray:
    return blocks[:, start : start + 2].view("<f2")


def _signed(fields: np.ndarray, zero: int = 0) -> np.ndarray:
    return fields.view(np.int8) - np.int8(zero)


def _plain(blocks: np.ndarray, *, bits: int, has_offset: bool) -> Parts:
    """A scale, perhaps an offset, perhaps 32 fifth bits, and 32 nibbles."""
    codes = _fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= _fields(blocks[:, -20:-16], 1, 1) * np.uint8(16)
    centre = {"offsets": _half(blocks, 2)} if has_offset else {"zero": 1 << bits - 1}
    return {"codes": codes, "scales": _half(blocks, 0), "bits": bits} | centre


def _q8_0(blocks: np.ndarray) -> Parts:
    return {"codes": blocks[:, 2:] ^ 128, "scales": _half(blocks, 0), "bits": 8, "zero": 128}


def _q2_k(blocks: np.ndarray) -> Parts:
    factors = {"scale_factors": _signed(blocks[:, :16] & 15), "offset_factors": _signed(blocks[:, :16] >> 4)}
    floats = {"scales": _half(blocks, 80), "offsets": -_half(blocks, 82)}
    return {"codes": _fields(blocks[:, 16:80], 2, 32), "bits": 4} | floats | factors


def _q3_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * np.uint8(4)
    factors = _signed(_fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4, 32)
    return {"codes": codes, "scales": _half(blocks, 108), "scale_factors": factors, "bits": 4, "zero": 4}


def _q4_k_or_q5_k(blocks: np.ndarray, *, bits: int) -> Parts:
    codes = _fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _fields(blocks[:, 16:48], 1, 32) * np.uint8(16)
    factors = np.array(quants.Q4_K.get_scale_min(blocks[:, 4:16]), np.int8)
    floats = {"scales": _half(blocks, 0), "offsets": -_half(blocks, 2)}
    return {"codes": codes, "bits": bits, "scale_factors": factors[0], "offset_factors": factors[1]} | floats


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * np.uint8(16)
    factors = _signed(blocks[:, 192:208])
    return {"codes": codes, "scales": _half(blocks, 208), "scale_factors": factors, "bits": 6, "zero": 32}


def _iq4_nl(blocks: np.ndarray, codes_at: int = 2) -> Parts:
    codes = _fields(blocks[:, codes_at:], 4, 16)
    return {"codes": codes, "scales": _half(blocks, 0), "bits": 4, "table": quants.IQ4_NL.kvalues}


def _iq4_xs(blocks: np.ndarray) -> Parts:
    factors = _signed(_fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4, 32)
    return _iq4_nl(blocks, codes_at=8) | {"scale_factors": factors}


def _mxfp4(blocks: np.ndarray) -> Parts:
    """The scale is a power of two, which bfloat16 holds exactly. The table's levels are doubled, so it is halved."""
    scales = np.ldexp(1.0, np.arange(256) - 128).astype(ml_dtypes.bfloat16)[blocks[:, :1]]
    return {"codes": _fields(blocks[:, 1:], 4, 16), "scales": scales, "bits": 4, "table": quants.MXFP4.kvalues}


def _by_levels(
    blocks: np.ndarray,
    *,
    kind: Type,
    sizes: tuple[float, ...],
    steps: Callable[[np.ndarray], np.ndarray] | None = None,
    scale_at: int = 0,
) -> Parts:
    """For types whose codes index a codebook of several weights. Each weight is still one of at most 16 levels.

    A weight is `scale * (2 * step + 1) * level`, and a level is one of `sizes` or its negative. With the scale set to
    1, gguf's own dequantizer shows which level each weight has.
    """
    table = np.unique([*sizes, *(-size for size in sizes)])
    unscaled = blocks.copy()
    _half(unscaled, scale_at)[:] = 1
    levels = quants.dequantize(unscaled, kind)
    parts = {"scales": _half(blocks, scale_at), "bits": 4, "table": (*table, *[0] * (16 - len(table)))}
    if steps:
        parts["scale_factors"] = factors = _signed(2 * steps(blocks) + 1)
        levels = levels.reshape(*factors.shape, -1) / factors[..., None]
    codes = np.zeros(levels.shape, np.uint8)
    for level in table[1:].tolist():
        codes += levels >= level
    return parts | {"codes": codes}


_IQ2 = partial(_by_levels, sizes=tuple(size / 8 for size in quants.IQ2_XXS.grid_map))
# These take four bits a weight once they are packed, which is more than in the file.
WIDENED: dict[Type, Callable[[np.ndarray], Parts]] = {
    Type.Q2_K: _q2_k,
    Type.Q3_K: _q3_k,
    Type.IQ1_S: partial(
        _by_levels, kind=Type.IQ1_S, sizes=(0.125, 0.875, 1.125), steps=lambda blocks: blocks[:, 35::2] >> 4 & 7
    ),
    Type.IQ2_XXS: partial(_IQ2, kind=Type.IQ2_XXS, steps=lambda blocks: blocks[:, 9::8] >> 4),
    Type.IQ2_XS: partial(_IQ2, kind=Type.IQ2_XS, steps=lambda blocks: _fields(blocks[:, -8:], 4, 1)),
    Type.IQ2_S: partial(_IQ2, kind=Type.IQ2_S, steps=lambda blocks: _fields(blocks[:, -8:], 4, 1)),
    Type.IQ3_XXS: partial(
        _by_levels,
        kind=Type.IQ3_XXS,
        sizes=tuple(size / 4 for size in quants.IQ3_XXS.grid_map),
        steps=lambda blocks: blocks[:, 69::4] >> 4,
    ),
    Type.IQ3_S: partial(
        _by_levels, kind=Type.IQ3_S, sizes=quants.IQ3_S.grid_map, steps=lambda blocks: _fields(blocks[:, -4:], 4, 1)
    ),
    Type.TQ1_0: partial(_by_levels, kind=Type.TQ1_0, sizes=(0, 1), scale_at=52),
    Type.TQ2_0: partial(_by_levels, kind=Type.TQ2_0, sizes=(0, 1, 2), scale_at=64),
}
READERS: dict[Type, Callable[[np.ndarray], Parts]] = {
    Type.Q4_0: partial(_plain, bits=4, has_offset=False),
    Type.Q4_1: partial(_plain, bits=4, has_offset=True),
    Type.Q5_0: partial(_plain, bits=5, has_offset=False),
    Type.Q5_1: partial(_plain, bits=5, has_offset=True),
    Type.Q8_0: _q8_0,
    Type.Q4_K: partial(_q4_k_or_q5_k, bits=4),
    Type.Q5_K: partial(_q4_k_or_q5_k, bits=5),
    Type.Q6_K: _q6_k,
    Type.IQ4_NL: _iq4_nl,
    Type.IQ4_XS: _iq4_xs,
    Type.MXFP4: _mxfp4,
    **WIDENED,
}
