"""Tells the user that the driver is compiling shaders, which can take seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int], None]  # is told how much is done, and the total
_QUIET_SECONDS = 0.5


@contextmanager
def shown(progress: Progress | None) -> Iterator[Progress]:
    """The caller's own `progress`, or else one that writes a line on a terminal and erases it at the end."""
    start, line = time.monotonic(), ""

    def show(done: int, total: int) -> None:
        nonlocal line
        if time.monotonic() - start >= _QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            line = f"vkcore: compiling shaders for this device, {done} of {total}"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield progress or show
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
