"""GPU time for each dispatch, from timestamp queries."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.op_names import reported_name
from vkcore.runtime.model import Model
from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.planning.templates import Step
from vkcore.runtime.recording import Recording
from vkcore.runtime.vulkan.timestamps import time_each
from vkcore.runtime.workspace import Slot, Workspace


@dataclass(frozen=True)
class Timing:
    op: str
    shader: str
    scope: str
    groups: int
    bytes: int  # of the tensors that it declares: more than it moves, if it touches only part of one
    microseconds: float
    flops: float = 0  # as its kernel estimates them


def profile(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], repeats: int = 10) -> list[Timing]:
    """Call the model `repeats` times with a barrier after every dispatch, and give each one's median time."""
    session, method = model._session, model._forward()
    executor = session.executor
    if executor is None:
        raise VkcoreError("The program has nothing on the GPU to profile. See its report for the reasons.")
    if not session.device.physical.timestamp_bits:
        raise VkcoreError("This device has no timestamp queries, so it cannot be profiled.")
    runs: list[list[tuple[Step, float]]] = []

    def timed(workspace: Workspace, plan: Plan, recording: Recording, slot: Slot) -> None:
        times = [0.0] * len(plan.steps)
        for piece in recording.pieces:
            for span, time in zip(piece, time_each(workspace.device, slot.fence, piece, recording.record), strict=True):
                times[span.step] += time
        runs[-1] += zip(plan.steps, times, strict=True)

    with session.lock():
        session.make_ready()
        usual, executor.runner = executor.runner, timed
        try:
            for _ in range(repeats + 1):
                runs.append([])
                method._start(tuple(args), dict(kwargs), wait=True)
        finally:
            executor.runner = usual
    alike = [[time for _, time in run] for run in runs[1:] if len(run) == len(runs[-1])]
    return [
        Timing(
            reported_name(step.node.op) if step.node else "(transfer)",
            step.dispatch.shader.name,
            step.node.scope if step.node else "",
            step.dispatch.groups,
            _bytes(step),
            float(time),
            step.dispatch.flops,
        )
        for (step, _), time in zip(runs[-1], np.median(alike, axis=0), strict=True)
    ]


def _bytes(step: Step) -> int:
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
        for tensor in (*step.reads, *step.writes)
    )
