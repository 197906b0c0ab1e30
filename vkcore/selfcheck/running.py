"""Runs one case on the device, and compares its results. A worker process does this."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.graph import Node, Value
from vkcore.runtime import profiling
from vkcore.runtime.matrix_layout import features_of
from vkcore.runtime.model import Model, load
from vkcore.runtime.planning.lowering import Lowering
from vkcore.runtime.planning.templates import Step
from vkcore.runtime.vulkan.device import open_device
from vkcore.selfcheck import case as cases

_TIMED_CALLS = 3
_WARMING_SECONDS = 0.5  # An idle GPU lowers its clocks, and needs about this much work to raise them.


def probe_layout(device: int) -> Iterator[dict[str, Any]]:
    yield {"known_layout": features_of(open_device(device)).known_layout}


def run_case(device: int, path: Path) -> Iterator[dict[str, Any]]:
    """Yields the fields of an `Outcome` as they become known, so that the shaders are named even after a crash."""
    case = cases.read(path)
    if case.program.report.cpu_ops:
        raise VkcoreError("Its program has CPU ops. Write it with vkcore.testing.write_check.")
    with load(case.program, device) as model:
        steps = planned_steps(model, case.inputs)
        yield {"shaders": _shaders(steps)}
        results = model(*case.inputs)
        results = [np.asarray(item) for item in (results if isinstance(results, tuple | list) else [results])]
        if cases.describe(results) != list(map(tuple, case.header.outputs)):
            raise VkcoreError(f"The results are {cases.describe(results)}, but should be {case.header.outputs}.")
        worst, problems, tolerance = 0.0, [], case.header.tolerance
        for number, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
            errors = errors_of(cases.sample(result), expected)
            worst = max(worst, float(errors.max(initial=0, where=np.isfinite(errors))))
            if wrong := int((errors > tolerance).sum()):
                sources = _ancestors(case.program.graph.outputs[number])
                shaders = ", ".join(_shaders(step for step in steps if step.node in sources)) or "a copy"
                problems.append(f"Result {number}, from {shaders}, is wrong in {wrong} of {errors.size} places.")
        yield {"error": worst, "problem": " ".join(problems)}
        if case.header.measures and not problems and open_device(device).physical.timestamp_bits:
            yield _speed(model, case)


def planned_steps(model: Model, inputs: Sequence[np.ndarray]) -> list[Step]:
    """The dispatches of a call of a model with one partition. No pipeline is made, and nothing runs on the device."""
    method = model._forward()
    call = method._bind(tuple(inputs), {})
    for stage in method._stages:
        if isinstance(stage, Lowering):
            return stage.lower(call._host, frozenset()).steps
        call._run_on_host(stage)
    return []


def errors_of(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each float's error, over its own magnitude plus the median one, which leaves room for sums that cancel.

    It is infinite for a wrong integer, and where either is an infinity or NaN that the other is not.
    """
    if expected.dtype.kind not in "fc":
        return np.where(actual == expected, 0.0, np.inf)
    wide = np.promote_types(expected.dtype, np.float64)
    actual, expected = actual.astype(wide), expected.astype(wide)
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    with np.errstate(all="ignore"):
        errors = np.abs(actual - expected) / (np.abs(expected) + (np.median(sizes) if sizes.size else 0))
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0.0, np.where(np.isnan(errors), np.inf, errors))


def _shaders(steps: Iterable[Step]) -> list[str]:
    """The copies to and from the host belong to no node, and every case has them."""
    return list(dict.fromkeys(step.dispatch.shader.name for step in steps if step.node))


def _ancestors(result: Value) -> set[Node]:
    found, waiting = set(), [result]
    while waiting:
        if (node := waiting.pop().producer) and node not in found:
            found.add(node)
            waiting += node.inputs
    return found


def _speed(model: Model, case: cases.Case) -> dict[str, Any]:
    """The speed of the dispatch that does the most work. Copies to and from the host do not count."""
    until = time.monotonic() + _WARMING_SECONDS
    while time.monotonic() < until:
        model(*case.inputs)
    timings = [one for one in profiling.profile(model, case.inputs, {}, _TIMED_CALLS) if one.op != "(transfer)"]
    is_bandwidth = case.header.measures == "bandwidth"
    work, took = max((one.bytes if is_bandwidth else one.flops, one.microseconds) for one in timings)
    if not (work and took):
        return {}
    return {"microseconds": took} | ({"gb_per_s": work / took / 1e3} if is_bandwidth else {"tflops": work / took / 1e6})
