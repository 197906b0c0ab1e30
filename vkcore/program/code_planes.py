"""Packs the codes of a matrix into the order that kernels read, and unpacks them.

The codes of each eight weights form two quads of bytes: weights 0, 4, 1, 5, and weights 2, 6, 3, 7. In that order one
mask gives a quad for an integer dot product, and another gives two neighbouring halves. A row starts with 16 bytes for
each block of 32 weights, and then has the remaining bits of each block.
"""

import numpy as np

from vkcore.program.weight_format import BLOCK, WeightFormat

_NIBBLES = np.uint32(0x0F0F0F0F)
_CHUNK = 1 << 18  # weights; the intermediate arrays then stay in the processor's cache


def pack_codes(codes: np.ndarray, format: WeightFormat) -> np.ndarray:
    rows, depth = codes.shape
    packed = np.zeros((rows, format.code_bytes(depth)), np.uint8)
    step = max(1, _CHUNK // depth)
    for start in range(0, rows, step):
        part = np.ascontiguousarray(codes[start : start + step])
        if format.bits == 4:
            packed[start : start + step] = _packed_nibbles(part)
            continue
        quads = _swapped(_swapped(part.view("<u8"), 16), 8).view("<u4").reshape(len(part), -1, 8)
        _fill_planes(*_planes(packed[start : start + step], depth, format.bits), quads, format.bits)
    return packed


def unpack_codes(packed: np.ndarray, format: WeightFormat, depth: int) -> np.ndarray:
    first, rest = _planes(np.ascontiguousarray(packed), depth, format.bits)
    if format.bits == 8:
        quads = np.concatenate([first, rest], -1)
    else:
        quads = np.stack([first & _NIBBLES, first >> 4 & _NIBBLES], -1).reshape(len(packed), -1, 8)
        for quad, word, shift, mask in _high_bits(format.bits):
            quads[..., quad] |= (rest[..., word] >> shift & mask) << 4
    return _swapped(_swapped(quads.reshape(len(packed), -1).view("<u8"), 8), 16).view(np.uint8)


def _packed_nibbles(codes: np.ndarray) -> np.ndarray:
    """What `_fill_planes` gives for 4-bit codes. Joining them into bytes first halves the data that is reordered."""
    words = codes.view("<u4")
    joined = words >> 12
    joined |= words
    words = joined.astype("<u2").view("<u4")  # The bytes hold codes 0 and 2, 1 and 3, 4 and 6, 5 and 7.
    difference = (words >> 8 ^ words) & 0xFF00
    difference *= 0x101
    words ^= difference
    return words.view(np.uint8)


def _fill_planes(first: np.ndarray, rest: np.ndarray, quads: np.ndarray, bits: int) -> None:
    if bits == 8:
        first[:], rest[:] = quads[..., :4], quads[..., 4:]
        return
    nibbles = (quads & _NIBBLES).reshape(-1)
    first[:] = (nibbles[::2] | nibbles[1::2] << 4).reshape(first.shape)
    for quad, word, shift, mask in _high_bits(bits):
        rest[..., word] |= (quads[..., quad] >> 4 & mask) << shift


def _planes(packed: np.ndarray, depth: int, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Views of a row's two parts, as 32-bit words, with an axis for the blocks."""
    words, blocks = packed.view("<u4"), depth // BLOCK
    first, rest = words[:, : 4 * blocks], words[:, 4 * blocks : bits * blocks]
    return first.reshape(len(words), blocks, 4), rest.reshape(len(words), blocks, bits - 4)


def _high_bits(bits: int) -> list[tuple[int, int, int, int]]:
    """For each quad of 5-bit or 6-bit codes: its number, and the word, shift and mask of its bits above the fourth."""
    extra = bits - 4
    return [(quad, *divmod(quad * extra, 8), 0x01010101 * ((1 << extra) - 1)) for quad in range(8 if extra else 0)]


def _swapped(words: np.ndarray, width: int) -> np.ndarray:
    """Swaps the middle two of every four fields of `width` bits."""
    difference = (words ^ words >> np.uint64(width)) & np.uint64(0xFFFF0000 if width == 16 else 0xFF000000FF00)
    return words ^ difference ^ difference << np.uint64(width)
