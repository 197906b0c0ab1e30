"""Copies large arrays on several threads, since one core moves only a part of what memory can."""

import os
from concurrent import futures
from functools import cache
from typing import Any

import numpy as np

_BYTES_PER_THREAD = 1 << 20  # a smaller share takes less time to copy than its thread takes to wake
_MAX_THREADS = 4


@cache
def _workers(process: int) -> futures.Executor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return futures.ThreadPoolExecutor(_MAX_THREADS - 1, "vkcore-copy")


def copy_into(target: np.ndarray, source: Any) -> np.ndarray:
    """`target[...] = source`, where `source` is a number or has the target's shape and dtype."""
    if target.nbytes < 2 * _BYTES_PER_THREAD:
        target[...] = source
        return target
    count = min(target.nbytes // _BYTES_PER_THREAD, _MAX_THREADS, os.cpu_count() or 1)
    axis = next((axis for axis, size in enumerate(target.shape) if size >= 4 * count), 0)
    own, *shares = zip(np.array_split(target, count, axis), np.array_split(source, count, axis), strict=True)
    started: list[futures.Future[None]] = []
    try:
        for share in shares:
            try:
                started.append(_workers(os.getpid()).submit(np.copyto, *share))
            except RuntimeError:  # once the main thread has ended, Python neither imports a pool nor gives one work
                np.copyto(*share)
        np.copyto(*own)
    finally:  # the caller may free either array once this returns, even after Ctrl-C
        futures.wait(started)
    for future in started:
        future.result()
    return target
