"""Cache folders and atomic writes."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

_PARTIAL = ".vkcore-{}.partial"
_ABANDONED_AFTER_SECONDS = 24 * 3600


def cache_folder(name: str) -> Path:
    """A folder under `$VKCORE_CACHE`, or under the user's cache folder. It may not exist yet."""
    return Path(os.environ.get("VKCORE_CACHE") or platformdirs.user_cache_dir("vkcore"), name)


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    _remove_abandoned(path.parent)
    partial = path.with_name(_PARTIAL.format(uuid.uuid4().hex))
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except PermissionError as error:  # Windows cannot replace a file that is open or mapped.
            raise OSError(error.errno, f"{error.strerror}; a loaded model or another program may hold it") from error
    finally:
        partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """A killed writer leaves its partial file behind."""
    for partial in folder.glob(_PARTIAL.format("[0-9a-f]" * 32)):
        with suppress(OSError):
            if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                partial.unlink()
