"""Reads the headers of a GGUF model's files, and checks that the files hold what the headers promise.

`gguf.GGUFReader` makes several arrays for each token, which takes seconds for a real vocabulary. It also trusts the
counts in a damaged file.
"""

from __future__ import annotations

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType, GGUFValueType, Keys

from vk_gguf.file_names import MAGIC, parts_of
from vk_gguf.metadata import CURE, Metadata
from vkcore import VkcoreError

_VERSIONS = (2, 3)
_MAX_RANK = 4
_SCALARS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    path: Path
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block, size = gguf.GGML_QUANT_SIZES[self.kind]
        return self.shape[-1] // block * size

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> Header:
    """The header of the model that `path` is part of, with the tensors of all its files."""
    paths = parts_of(path)
    if len(paths) > 1 and (missing := next((part for part in paths if not part.exists()), None)):
        raise VkcoreError(f"{missing} is missing. Put all {len(paths)} parts of the model in one folder.")
    parts = list(map(_read_file, paths))
    first = parts[0][0]
    if len(parts) == 1 and first.get(Keys.Split.LLM_KV_SPLIT_COUNT, int, 1) <= 1:
        count = None
    else:
        _check_parts([metadata for metadata, _ in parts])
        count = first.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, int)
    tensors: dict[str, StoredTensor] = {}
    for tensor in (tensor for _, listed in parts for tensor in listed):
        if tensors.setdefault(tensor.name, tensor) is not tensor:
            raise VkcoreError(f"{tensor.path} is damaged: the tensor {tensor.name!r:.80} comes twice. {CURE}")
    if count not in (None, len(tensors)):
        raise VkcoreError(f"The parts of {first.name} hold {len(tensors)} tensors, not {count}. {CURE}")
    return Header(first, tensors)


def leading_metadata(start: bytes, name: str) -> Metadata:
    """The keys that lie wholly within the first bytes of a file."""
    values, cursor = {}, _Cursor(start)
    with suppress(EOFError, ValueError):
        for key, value in cursor.entries(cursor.counts(name)[1]):
            values[key] = value
    return Metadata(values, name)


def _check_parts(parts: list[Metadata]) -> None:
    for index, metadata in enumerate(parts):
        number = metadata.get(Keys.Split.LLM_KV_SPLIT_NO, int, 0)
        count = metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, int, 1)
        if (number, count) != (index, len(parts)):
            raise VkcoreError(
                f"{metadata.name} is part {number + 1} of {count}, which its name does not say. "
                f"Name the parts as in NAME-00001-of-{count:05}.gguf."
            )


def _read_file(path: Path) -> tuple[Metadata, list[StoredTensor]]:
    try:
        if not path.stat().st_size:
            raise EOFError
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data), path)
    except OSError as error:
        raise VkcoreError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except EOFError:
        raise VkcoreError(f"{path} is truncated or damaged: it ends inside its header. {CURE}") from None
    except ValueError as error:
        raise VkcoreError(f"{path} is damaged: {error}. {CURE}") from error


def _parse(cursor: _Cursor, path: Path) -> tuple[Metadata, list[StoredTensor]]:
    tensor_count, key_count = cursor.counts(str(path))
    values: dict[str, Any] = {}
    for key, value in cursor.entries(key_count):
        if key in values:
            raise ValueError(f"the key {key!r:.80} comes twice")
        values[key] = value
    metadata = Metadata(values, str(path))
    listed = [cursor.tensor(path) for _ in range(tensor_count)]
    alignment = metadata.size(Keys.General.ALIGNMENT, gguf.GGUF_DEFAULT_ALIGNMENT)
    if alignment & (alignment - 1):
        raise ValueError(f"its alignment, {alignment}, is not a power of two")
    start = end = cursor.at + -cursor.at % alignment
    tensors = []
    for name, kind, shape, offset in sorted(listed, key=lambda item: item[-1]):
        if offset % alignment or start + offset < end:
            raise ValueError(f"the tensor {name!r:.80} is misaligned, or overlaps another")
        tensors.append(StoredTensor(name, kind, shape, path, start + offset))
        end = start + offset + tensors[-1].nbytes
    if tensors and end > len(cursor.data):
        raise VkcoreError(f"{path} is truncated: it has {len(cursor.data):,} of {end:,} bytes. {CURE}")
    return metadata, tensors


class _Cursor:
    """Raises EOFError at the end of the data, and ValueError for what the format does not allow."""

    def __init__(self, data: Any) -> None:
        self.data, self.at = data, 0

    def counts(self, name: str) -> tuple[int, int]:
        """Reads the start of a file, and returns its numbers of tensors and of keys."""
        if (magic := self._take(len(MAGIC))) != MAGIC:
            is_pointer = magic == b"vers"
            cure = "It seems to be a Git LFS pointer: run `git lfs pull`." if is_pointer else CURE
            raise VkcoreError(f"{name} is not a GGUF file: it starts with {magic!r}. {cure}")
        version, tensors, keys = self._unpack("IQQ")
        if version not in _VERSIONS:
            what = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            raise VkcoreError(f"{name} {what}, but only little-endian GGUF 2 and 3 are supported. {CURE}")
        return tensors, keys

    def entries(self, count: int) -> Iterator[tuple[str, Any]]:
        for _ in range(count):
            key, (kind,) = self._strings(1)[0], self._unpack("I")
            if kind == GGUFValueType.ARRAY:
                yield key, self._values(key, *self._unpack("IQ"))
            else:
                yield key, self._values(key, kind, 1)[0]

    def tensor(self, path: Path) -> tuple[str, GGMLQuantizationType, tuple[int, ...], int]:
        name, (rank,) = self._strings(1)[0], self._unpack("I")
        if not 0 < rank <= _MAX_RANK:
            raise ValueError(f"the tensor {name!r:.80} has {rank} dimensions")
        *sizes, kind, offset = self._unpack(f"{rank}QIQ")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise VkcoreError(
                f"{path} holds {name!r:.80} in the unknown type {kind}. Choose another quantization, such as Q4_K_M."
            )
        if not all(sizes) or sizes[0] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"the tensor {name!r:.80} has the impossible shape {sizes[::-1]}")
        return name, GGMLQuantizationType(kind), tuple(sizes[::-1]), offset

    def _values(self, key: str, kind: Any, count: int) -> list[Any]:
        if count > len(self.data) - self.at:
            raise EOFError
        if kind == GGUFValueType.STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise ValueError(f"the key {key!r:.80} has the unknown type {kind}")
        return list(self._unpack(f"{count}{_SCALARS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        take, length_of = self._take, _LENGTH.unpack
        return [take(*length_of(take(_LENGTH.size))).decode(errors="replace") for _ in range(count)]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, length: int) -> bytes:
        start, self.at = self.at, self.at + length
        if self.at > len(self.data):
            raise EOFError
        return self.data[start : self.at]
