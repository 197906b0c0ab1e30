"""Finds the installed plugins' cases, runs them all, and looks for the switch that avoids each failure."""

from __future__ import annotations

import importlib.util
import math
import os
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from vkcore.errors import VkcoreError
from vkcore.registry import selection
from vkcore.registry.discovery import normalize
from vkcore.runtime.vulkan.physical import hidden_features
from vkcore.selfcheck.case import Header, read_header
from vkcore.selfcheck.running import run_case
from vkcore.selfcheck.worker import Worker

HIDE, DISABLE = "VKCORE_HIDE_FEATURES", "VKCORE_DISABLE"
_HIDINGS = ("layout", "dot", "matrix", "dot,matrix", "queue", "budget")  # in the order in which they are tried
_MOST_WORKERS = 4  # Most of the time goes to the driver's compiler, and each worker holds device memory.
# A timed case is left out if a smaller one took longer than this. It would be slow, and show no higher speed.
_LONG_MICROSECONDS = 2000


@dataclass
class Outcome:
    plugin: str
    case: str
    status: str = ""  # "pass", "fail" or "skip"
    problem: str = ""  # why it failed or was skipped
    shaders: list[str] = field(default_factory=list)
    error: float | None = None  # the largest finite one
    tolerance: float | None = None
    microseconds: float | None = None
    gb_per_s: float | None = None
    tflops: float | None = None
    switch: str = ""  # as VARIABLE=VALUE. A failure has none if it did not happen again.


def case_files() -> Iterator[tuple[str, Path]]:
    """Each plugin's name with each of its cases. No plugin is imported."""
    for name, plugin in selection.available().items():
        spec = importlib.util.find_spec(plugin.package) if plugin.package else None
        for folder in (spec and spec.submodule_search_locations) or ():
            yield from ((name, path) for path in sorted(Path(folder, "checks").glob("*.npz")))


def _disabled() -> set[str]:
    parts = (name.partition(":") for name in selection.disabled_by_environment())
    return {normalize(plugin) + colon + feature for plugin, colon, feature in parts}


def combined_switches(outcomes: list[Outcome]) -> list[str]:
    """The settings that avoid all the failures together, and keep what the environment has switched off already."""
    settings = []
    for variable, present in ((HIDE, hidden_features()), (DISABLE, _disabled())):
        values = [one.switch.partition("=")[2] for one in outcomes if one.switch.startswith(variable)]
        if names := {name for value in values for name in value.split(",")}:
            names |= present
            names -= {name for name in names if ":" in name and name.partition(":")[0] in names}
            settings.append(f"{variable}={','.join(sorted(names))}")
    return settings


@dataclass
class _Job:
    path: Path
    header: Header
    outcome: Outcome

    @property
    def disabling(self) -> str:
        return self.outcome.plugin + (f":{self.header.feature}" if self.header.feature else "")


class Suite:
    def __init__(self, device: int) -> None:
        self._device = device
        self.outcomes: list[Outcome] = []
        self._jobs: list[_Job] = []
        installed, disabled = selection.available(), _disabled()
        for plugin, path in case_files():
            self.outcomes.append(outcome := Outcome(plugin, path.stem))
            try:
                job = _Job(path, read_header(path), outcome)
            except VkcoreError as error:
                outcome.status, outcome.problem = "fail", str(error)
                continue
            outcome.tolerance = job.header.tolerance
            if missing := [name for name in job.header.needs if name not in installed]:
                outcome.status, outcome.problem = "skip", f"It needs {', '.join(missing)}: not installed."
            elif off := sorted(disabled & {plugin, job.disabling, *job.header.needs}):
                outcome.status, outcome.problem = "skip", f"{DISABLE} has {', '.join(off)}."
            else:
                self._jobs.append(job)

    def run(self) -> Iterator[Outcome]:
        """Yields each outcome when it is known. `find_switches` then completes those that failed."""
        yield from [outcome for outcome in self.outcomes if outcome.status]
        with ExitStack() as stack:
            count = min(os.cpu_count() or 1, _MOST_WORKERS)
            idle: queue.LifoQueue[Worker] = queue.LifoQueue()
            for _ in range(count):
                idle.put(stack.enter_context(closing(Worker())))

            def run(job: _Job) -> Outcome:
                worker = idle.get()
                vars(job.outcome).update(worker.run(run_case, self._device, job.path))
                idle.put(worker)
                job.outcome.status = "fail" if job.outcome.problem else "pass"
                return job.outcome

            pool = ThreadPoolExecutor(count)
            stack.callback(pool.shutdown, cancel_futures=True)
            yield from pool.map(run, [job for job in self._jobs if not job.header.measures])
            # Timed cases have the device to themselves.
            slow: dict[tuple[str, str], str] = {}
            for job in sorted((job for job in self._jobs if job.header.measures), key=_timing_order):
                outcome, kind = job.outcome, (job.outcome.plugin, job.header.measures)
                if kind in slow:
                    outcome.status, outcome.problem = "skip", f"It runs only if {slow[kind]} is right and quick."
                elif (run(job).microseconds or math.inf) > _LONG_MICROSECONDS:
                    slow[kind] = outcome.case
                yield outcome

    def find_switches(self) -> None:
        failed = [job for job in self._jobs if job.outcome.status == "fail"]
        # A fault that comes and goes would seem to be cured by whatever is tried first.
        failed = self._failing(failed, hidden := hidden_features())
        for hiding in _HIDINGS:
            if (wider := hidden | set(hiding.split(","))) != hidden:
                for job in failed:
                    job.outcome.switch = f"{HIDE}={hiding}"
                failed = self._failing(failed, wider)
        for job in failed:  # This cannot be tried, since it acts when a model is compiled.
            job.outcome.switch = f"{DISABLE}={job.disabling}"

    def _failing(self, jobs: list[_Job], hidden: set[str]) -> list[_Job]:
        with closing(Worker({HIDE: ",".join(hidden)})) as worker:
            return [job for job in jobs if worker.run(run_case, self._device, job.path).get("problem")]


def _timing_order(job: _Job) -> tuple[str, str, int]:
    return job.outcome.plugin, job.header.measures, job.header.input_size
