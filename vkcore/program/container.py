"""Opens `.vkp` files. Their weights are mapped into memory, not read."""

import mmap
import os
import stat
from dataclasses import replace

from vkcore.errors import VkcoreError
from vkcore.program.file_format import cause_of, to_bytes
from vkcore.program.program import Program, from_bytes

__all__ = ["from_bytes", "read", "to_bytes"]


def read(path: str | os.PathLike[str]) -> Program:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise OSError("it is not a regular file")
        with open(path, "rb") as file:
            is_empty = os.fstat(file.fileno()).st_size == 0
            content = b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise VkcoreError(f"Cannot open {path}: {cause_of(error)}. Give the path of a .vkp file.") from error
    return replace(from_bytes(content, str(path)), is_from_file=True)
