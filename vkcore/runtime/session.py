"""What a model's methods share, and the rules for using it: one thread at a time, and never after close or fork."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vkcore.errors import VkcoreError
from vkcore.runtime.memory.state import State

if TYPE_CHECKING:  # a program with no GPU partition must not need the Vulkan loader
    from vkcore.runtime.executor import Executor
    from vkcore.runtime.vulkan.device import Device


class Session:
    def __init__(self, state: State, sizes: dict[str, int], wanted_device: int | str | None) -> None:
        self.state, self.sizes = state, sizes
        self.executor: Executor | None = None
        # Both flags are set before the work that they cover and cleared after it, so Ctrl-C leaves them right.
        self.needs_recovery = False  # True if work was interrupted, and the executor may hold a part of it
        self.needs_reset = False  # True if a call was interrupted while it was writing mutable buffers
        self.is_closed = False
        self._wanted_device = wanted_device
        self._lock, self._pid = threading.RLock(), os.getpid()

    @property
    def device(self) -> Device:
        if self.executor:
            return self.executor.workspace.device
        from vkcore.runtime.vulkan.device import open_device

        return open_device(self._wanted_device)

    def adopt(self, executor: Executor) -> None:
        """From now on the executor's memory is freed when this session is closed or dropped."""
        self.executor = executor
        self._finalizer = weakref.finalize(self, _release, executor, self._pid)
        self._finalizer.atexit = False

    def lock(self) -> Any:
        """The lock to hold while the model is used. Call `make_ready` first thing under it."""
        if self.executor and self._pid != os.getpid():
            raise VkcoreError(
                "A model cannot be used after fork. Start workers with the 'spawn' method and load there."
            )
        if self._is_in_use_here():
            raise VkcoreError(
                "The model is in the middle of a call on this thread, as in a signal handler. Use it later."
            )
        return self._lock

    def make_ready(self) -> None:
        if self.is_closed:
            self._free()
            raise VkcoreError("The model is closed. Load it again.")
        if self.executor:
            if self.executor.workspace.device.is_lost:
                raise VkcoreError("The device was lost: close its models and load them again.")
            if self.needs_recovery:
                self.executor.recover()
                self.needs_recovery = False

    @contextmanager
    def idle(self) -> Iterator[None]:
        """For work between calls, under the lock: the queued calls finish first, and an interruption is remembered."""
        self.make_ready()
        self.needs_recovery = True
        if self.executor:
            self.executor.collect_all()
        yield
        self.needs_recovery = False

    def close(self) -> None:
        if self.executor and self._pid != os.getpid():
            return
        if self._is_in_use_here():  # a signal handler interrupted a call, which goes on; the next use frees the memory
            self.is_closed = True
            return
        with self._lock:
            self.is_closed = True
            self._free()

    def _is_in_use_here(self) -> bool:
        """The lock itself is asked, since Ctrl-C could leave a flag of our own set."""
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def _free(self) -> None:
        self.state.written.clear()
        if self.executor:
            self._finalizer()


def _release(executor: Executor, pid: int) -> None:
    if pid == os.getpid():
        executor.close()
