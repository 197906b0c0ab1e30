"""The ways in which checkpoints store small numbers."""

import ml_dtypes
import numpy as np

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def unpack_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Reads the last axis as one little-endian stream of unsigned fields, and gives them as uint8."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream
    if 8 % bits == 0:
        fields = [stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(*stream.shape[:-1], -1)
    single = np.unpackbits(stream, -1, stream.shape[-1] * 8 // bits * bits, bitorder="little")
    return np.packbits(single.reshape(*stream.shape[:-1], -1, bits), -1, bitorder="little")[..., 0]


def float8_levels(dtype: np.dtype) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)


def powers_of_two(exponents: np.ndarray) -> np.ndarray:
    """E8M0 scales as bfloat16, which has the same exponent field."""
    return np.where(exponents, exponents.astype(np.uint16) << 7, np.uint16(0x40)).view(ml_dtypes.bfloat16)
