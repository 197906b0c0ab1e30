"""Copies large arrays on several threads, since one core moves only a part of what memory can."""

import os
import threading
from typing import Any

import numpy as np

_BYTES_PER_THREAD = 2 << 20  # a smaller share takes less time to copy than its thread takes to start
_MAX_THREADS = 4


def copy_into(target: np.ndarray, source: Any) -> np.ndarray:
    """`target[...] = source`, where `source` is a number or has the target's shape and dtype."""
    if target.nbytes < 2 * _BYTES_PER_THREAD:
        target[...] = source
        return target
    count = min(target.nbytes // _BYTES_PER_THREAD, _MAX_THREADS, os.cpu_count() or 1)
    axis = next((axis for axis, size in enumerate(target.shape) if size >= 4 * count), 0)
    own, *shares = zip(np.array_split(target, count, axis), np.array_split(source, count, axis), strict=True)
    threads = []
    try:
        for share in shares:
            threads.append(thread := threading.Thread(target=np.copyto, args=share))
            try:
                thread.start()
            except RuntimeError:  # Python is shutting down, or the process may have no more threads
                np.copyto(*share)
        np.copyto(*own)
    finally:  # the caller may free either array once this returns, even after Ctrl-C
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    return target
