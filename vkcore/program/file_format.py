"""The `.vkp` file: a header, a FlatBuffer that holds the graphs, and then the aligned weights."""

import io
import mmap
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import xxhash

from vkcore.errors import VkcoreError
from vkcore.files import atomic_write
from vkcore.program import encoding, flatbuffer
from vkcore.program.arrays import byte_chunks, digest_of, is_filled
from vkcore.program.contents import Contents
from vkcore.program.dtypes import NAMES
from vkcore.program.validate import validate

MAGIC = b"\x89VKP\r\n\x1a\n"
VERSION = 2
# Magic, version, checksum of all that follows it, size of the FlatBuffer, size of the data section.
HEADER = struct.Struct("<8sQQQQ")
CHECKED_FROM = 24
ALIGNMENT = 256
MAX_GRAPH_BYTES = 64 << 20


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _DataSection:
    """Gives each distinct array one place."""

    def __init__(self) -> None:
        self.size = 0
        self.arrays: list[np.ndarray] = []
        self._offsets: dict[bytes, int] = {}

    def place(self, array: np.ndarray) -> dict[str, Any]:
        if is_filled(array):
            array = array[(slice(1),) * array.ndim]
        digest = digest_of(array)
        if digest not in self._offsets:
            self._offsets[digest] = self.size
            self.arrays.append(array)
            self.size += _aligned(array.nbytes)
        return {"dtype": NAMES[array.dtype], "offset": self._offsets[digest], "count": array.size}


def _write(program: Contents, file: BinaryIO) -> None:
    data = _DataSection()
    try:
        graph = flatbuffer.encode(encoding.to_tables(program, data.place))
    except (TypeError, UnicodeError) as error:
        raise VkcoreError(f"This program cannot be saved: {error}.") from error
    if len(graph) > MAX_GRAPH_BYTES:
        raise VkcoreError(f"This program cannot be saved: its graph is over {MAX_GRAPH_BYTES >> 20} MiB. Split it.")
    checksum = xxhash.xxh3_64()

    def put(content: Any) -> None:
        checksum.update(content)
        file.write(content)

    file.write(bytes(CHECKED_FROM))
    put(HEADER.pack(MAGIC, VERSION, 0, len(graph), data.size)[CHECKED_FROM:] + graph)
    put(bytes(-file.tell() % ALIGNMENT))
    for array in data.arrays:
        for chunk in byte_chunks(array):
            put(chunk.data)
        put(bytes(-array.nbytes % ALIGNMENT))
    file.seek(0)
    file.write(HEADER.pack(MAGIC, VERSION, checksum.intdigest(), len(graph), data.size))


def save(program: Contents, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise VkcoreError(f"save takes a path, not a {type(path).__name__}.")
    try:
        with atomic_write(Path(path)) as file:
            _write(program, file)
    except (OSError, ValueError) as error:
        raise VkcoreError(f"Cannot save {path}: {cause_of(error)}. Any earlier file there is unchanged.") from error


def cause_of(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def to_bytes(program: Contents) -> bytes:
    file = io.BytesIO()
    _write(program, file)
    return file.getvalue()


def parse(content: bytes | mmap.mmap, name: str) -> Contents:
    """Trusts nothing in `content`. Each format version only appends fields, so one reader serves them all."""

    def damaged(cause: object) -> VkcoreError:
        return VkcoreError(f"{name} is damaged: {cause}. Compile it again, or restore a copy.")

    if content[: len(MAGIC)] != MAGIC:
        raise VkcoreError(f"{name} is not a .vkp file. Make one with `vkcore compile` or Program.save.")
    if len(content) < HEADER.size:
        raise damaged("it is truncated")
    _, version, checksum, graph_size, data_size = HEADER.unpack_from(content)
    if version > VERSION:
        raise VkcoreError(f"{name} has format version {version}; this vkcore reads up to {VERSION}. Upgrade vkcore.")
    if version < 1 or graph_size > MAX_GRAPH_BYTES:
        raise damaged("its header makes no sense")
    data_start = _aligned(HEADER.size + graph_size)
    if len(content) != data_start + data_size:
        raise damaged(f"it is truncated or extended ({len(content)} bytes, not {data_start + data_size})")
    whole = np.frombuffer(content, np.uint8)
    if xxhash.xxh3_64_intdigest(whole[CHECKED_FROM:].data) != checksum:
        raise damaged("its checksum does not match")
    try:
        tables = flatbuffer.decode(content[HEADER.size : HEADER.size + graph_size])
        program = encoding.from_tables(tables, whole[data_start:])
        validate(program)
    except LookupError as error:
        raise damaged(f"it names something that does not exist ({error})") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise damaged(error) from error
    return program
