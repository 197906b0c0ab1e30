"""Runs PyTorch's ops in worker processes: many of them crash on arguments that do not fit together."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from vkcore.errors import VkcoreError, first_line
from vkcore.program import aten
from vkcore.runtime.cpu import worker

_idle: list[_Worker] = []  # shared by all models, since one takes seconds to start
_generator_lock = threading.Lock()  # so that two threads never draw the same random numbers


class _Worker:
    def __init__(self) -> None:
        try:
            if not sys.executable or getattr(sys, "frozen", False):
                raise OSError("this program has no Python interpreter of its own")
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                # Ctrl-C is the parent's to handle. The first of these is for POSIX, and the second for Windows.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise VkcoreError(
                f"No process could be started for the program's CPU ops: {first_line(error)}. "
                "If you trust the program, load it with isolate=False."
            ) from error

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            worker.send(self._process.stdin, request)
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            status = self.stop()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise ChildProcessError(
                f"PyTorch crashed ({cause}). The op's arguments make no sense, or memory ran out."
            ) from error
        except BaseException:
            self.stop()
            raise

    def stop(self) -> int:
        self._process.kill()
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                if pipe:
                    pipe.close()
        return self._process.wait()


def prepare() -> None:
    """Start a worker now, so that it is ready sooner."""
    _idle.append(_take())


def run(name: str, op: Any, args: tuple[Any, ...]) -> list[Any]:
    """Does what `aten.run` does, in a worker process."""
    with _generator_lock if aten.is_random(op) else contextlib.nullcontext():
        taken = _take()
        reply = taken.ask((name, args, aten.Settings.for_op(op)))
        _idle.append(taken)
        if isinstance(reply, str):
            raise RuntimeError(reply)
        results, settings = reply
        settings.adopt_generator()
        return results


def _take() -> _Worker:
    with contextlib.suppress(IndexError):
        while not (found := _idle.pop()).is_alive:
            found.stop()
        return found
    return _Worker()


@atexit.register
def _stop_all() -> None:
    while _idle:
        _idle.pop().stop()


def _disown() -> None:
    """A forked child starts workers of its own."""
    global _generator_lock
    _generator_lock = threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
