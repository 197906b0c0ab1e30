"""Keeps the large constants that compiling makes in temporary files, so that they do not stay in host memory."""

from __future__ import annotations

import mmap
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import IO, Any

import numpy as np

from vkcore.errors import VkcoreError

IN_MEMORY_BYTES = 256 << 20  # one compile's new constants go to files once they exceed this
_SMALL_BYTES = 64 << 10
_FILE_BYTES = 256 << 20  # the least size of a file, as each one holds a descriptor open
_ALIGNMENT = 256


class _Mapping(mmap.mmap):
    """A mapped temporary file, which disappears with the last array that lies in it."""


class Spill:
    def __init__(self) -> None:
        self._files = ExitStack()
        self._file: IO[bytes] | None = None
        self._mappings: list[_Mapping] = []
        self._made = 0  # bytes of all the constants seen

    def close(self) -> None:
        self._files.close()

    def keep(self, array: np.ndarray) -> np.ndarray:
        """The array itself, or a copy in a file if it is large and enough others are in memory already."""
        if array.nbytes < _SMALL_BYTES or _owner(array) is not None or not array.flags.c_contiguous:
            return array
        self._made += array.nbytes
        return array if self._made <= IN_MEMORY_BYTES else self.write([array], array.shape, array.dtype)

    def write(self, chunks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array in a file, made of these contiguous pieces."""
        try:
            file = self._file_with_room(int(np.prod(shape)) * dtype.itemsize)
            offset = file.tell()
            for chunk in chunks:
                file.write(chunk.reshape(-1).view(np.uint8).data)
            file.seek(-file.tell() % _ALIGNMENT, 1)
            file.flush()
        except OSError as error:
            raise VkcoreError(
                f"Cannot copy the weights to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR."
            ) from error
        for mapping in self._mappings:  # a pass has probably read earlier constants to make this one
            _drop_pages(mapping)
        return np.ndarray(shape, dtype, self._mappings[-1], offset)

    def _file_with_room(self, size: int) -> IO[bytes]:
        if self._file is None or self._file.tell() + size > len(self._mappings[-1]):
            length = max(size, _FILE_BYTES, sum(map(len, self._mappings)) // 4)
            self._file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.truncate(length)
            self._mappings.append(_Mapping(self._file.fileno(), length, access=mmap.ACCESS_READ))
        return self._file


_active: ContextVar[Spill | None] = ContextVar("spill", default=None)


@contextmanager
def spilling() -> Iterator[Spill]:
    """Within the block, `kept` may move arrays to files."""
    token = _active.set(spill := Spill())
    try:
        yield spill
    finally:
        _active.reset(token)
        spill.close()


def kept(array: np.ndarray) -> np.ndarray:
    spill = _active.get()
    return spill.keep(array) if spill else array


def is_own(array: np.ndarray) -> bool:
    """Whether NumPy or a Spill allocated the array, as for whatever a pass computes. A module's belong to torch."""
    return isinstance(_owner(array), _Mapping | None)


def release(array: np.ndarray) -> None:
    """Call this after reading an array. If it lies in a file, its pages stop counting as this process's memory."""
    if isinstance(owner := _owner(array), _Mapping):
        _drop_pages(owner)


def _owner(array: np.ndarray) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base


def _drop_pages(mapping: _Mapping) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):  # Windows has no such call
        mapping.madvise(mmap.MADV_DONTNEED)
