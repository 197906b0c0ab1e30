"""Copies large arrays on several threads, since one core moves only a part of what memory can."""

import os
from concurrent import futures
from functools import cache
from typing import Any

import numpy as np

# A smaller share takes less time to copy than its thread takes to wake, above all on a virtual machine.
# Writes to a device's memory are the slower, so there threads pay sooner.
_SHARE_TO_DEVICE, _SHARE_TO_HOST = 2 << 20, 3 << 20
_MAX_THREADS = 4


@cache
def _workers(process: int) -> futures.Executor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return futures.ThreadPoolExecutor(_MAX_THREADS - 1, "vkcore-copy")


def copy_out(staged: np.ndarray) -> np.ndarray:
    return _copy(np.empty_like(staged), staged, _SHARE_TO_HOST)


def copy_into(staged: np.ndarray, source: Any) -> None:
    _copy(staged, source, _SHARE_TO_DEVICE)


def _copy(target: np.ndarray, source: Any, least_share: int) -> np.ndarray:
    """`target[...] = source`, where `source` is a number or has the target's shape and dtype."""
    if target.nbytes < 2 * least_share:
        target[...] = source
        return target
    count = min(target.nbytes // least_share, _MAX_THREADS, os.cpu_count() or 1)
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
