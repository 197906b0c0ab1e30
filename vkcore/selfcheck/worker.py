"""A process for work on the device, so that a driver that crashes or hangs costs only one task."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vkcore.errors import VkcoreError, first_line

TASK_SECONDS = 120
_EXIT_SECONDS = 5
Task = Callable[..., Iterator[dict[str, Any]]]


class Worker:
    """The process starts with the first task, and again after a task that raised, since the device may be lost."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = dict(environment or {})
        self._process: Any = None

    def run(self, task: Task, *args: Any) -> dict[str, Any]:
        """Merges all that the generator `task(*args)` yields. If it does not finish, "problem" says why."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._environment), daemon=True)
            process.start()
            self._process = process
            theirs.close()
        fields: dict[str, Any] = {}
        try:
            self._pipe.send((task, args))
            while self._pipe.poll(TASK_SECONDS):
                if (message := self._pipe.recv()) is None:
                    return fields
                if isinstance(message, str):
                    self.close()
                    return fields | {"problem": message}
                fields |= message
            self.close()
            return fields | {"problem": f"It did not finish in {TASK_SECONDS} seconds."}
        except (EOFError, OSError):
            return fields | {"problem": f"Its process crashed, with exit code {self.close()}."}

    def close(self) -> int | None:
        """Ends the process, and returns its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        self._pipe.close()
        process.join(_EXIT_SECONDS)
        process.kill()
        process.join(_EXIT_SECONDS)
        return process.exitcode


def _serve(pipe: Any, environment: dict[str, str]) -> None:
    """For each task, sends what it yields, and then None or the text of its error."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends it at once, even inside the driver.
    os.environ.update(environment)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), contextlib.suppress(EOFError, OSError):
        while True:  # Python's stderr is dropped because the workers' progress lines would break up the report.
            task, args = pipe.recv()
            try:
                for fields in task(*args):
                    pipe.send(fields)
                pipe.send(None)
            except VkcoreError as error:
                pipe.send(str(error))
            except Exception as error:
                pipe.send(f"{type(error).__name__}: {first_line(error)}")
