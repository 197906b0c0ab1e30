"""NumPy arrays: sharing them with torch, and walking large ones without copying them whole."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from vkcore.program import spill
from vkcore.program.dtypes import NAMES, NUMPY

CHUNK_BYTES = 32 << 20


def is_filled(array: np.ndarray) -> bool:
    """Whether `array` is one element, broadcast."""
    return array.size > 1 and not any(
        stride for stride, size in zip(array.strides, array.shape, strict=True) if size > 1
    )


def byte_chunks(array: np.ndarray, dtype: np.dtype | None = None) -> Iterator[np.ndarray]:
    """The bytes of `array` as `dtype`, in row-major order, at most CHUNK_BYTES at a time."""
    dtype = dtype or array.dtype
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    if array.size == 0:
        return
    rows = CHUNK_BYTES // (array.size // len(array) * dtype.itemsize)
    if rows == 0:
        for row in array:
            yield from byte_chunks(row, dtype)
        return
    for start in range(0, len(array), rows):
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(array[start : start + rows], dtype)
        yield chunk.reshape(-1).view(np.uint8)
        spill.release(array)


def digest_of(array: np.ndarray) -> bytes:
    """A 128-bit hash of the array's bytes in row-major order."""
    digest = xxhash.xxh3_128()
    for chunk in byte_chunks(array):
        digest.update(chunk.data)
    return digest.digest()


def place_of(array: np.ndarray) -> tuple[Any, ...]:
    """Two arrays have the same place if they are the same view of the same memory."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


def dtype_name(torch_dtype: Any) -> str:
    return str(torch_dtype).removeprefix("torch.")


def from_torch(tensor: Any) -> np.ndarray:
    """An array that shares a CPU tensor's memory; bfloat16 and float8 become ml_dtypes' types."""
    dtype = NUMPY[dtype_name(tensor.dtype)]
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if dtype.isbuiltin == 1:
        return tensor.numpy()
    import torch

    return tensor.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(dtype)


def to_torch(array: np.ndarray) -> Any:
    """A tensor that shares the array's memory. If the array is read-only, do not write to it."""
    import torch

    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    bits = array if array.dtype.type.__module__ == "numpy" else array.view(f"int{8 * array.itemsize}")
    if bits.flags.writeable:
        tensor = torch.from_numpy(bits)
    else:
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.from_numpy(bits)
    return tensor if bits is array else tensor.view(getattr(torch, NAMES[array.dtype]))
