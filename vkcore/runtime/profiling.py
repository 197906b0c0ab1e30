"""GPU time for each dispatch, from timestamp queries."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.dispatch import Dispatch
from vkcore.runtime.executor import Executor, Slot
from vkcore.runtime.planning.plan import Plan, Recording
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.commands import Commands
from vkcore.runtime.vulkan.vk import ffi, lib

if TYPE_CHECKING:
    from vkcore.runtime.model import Model


@dataclass(frozen=True)
class Timing:
    op: str
    shader: str
    scope: str
    groups: int
    bytes: int  # of the tensors that it declares: more than it moves, if it touches only part of one
    microseconds: float


def profile(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], repeats: int = 10) -> list[Timing]:
    """Call the model `repeats` times with a barrier after every dispatch, and give each one's median time."""
    executor = model._executor
    if executor is None:
        raise VkcoreError("The program has nothing on the GPU to profile. See its report for the reasons.")
    if not executor.resident.device.physical.timestamp_bits:
        raise VkcoreError("This device has no timestamp queries, so it cannot be profiled.")
    runs: list[list[tuple[Dispatch, float]]] = []

    def timed(executor: Executor, plan: Plan, recording: Recording, slot: Slot) -> None:
        runs[-1] += zip(plan.dispatches, _time(executor, plan, recording, slot), strict=True)

    with model._own_lock():
        model._make_ready()
        usual, executor.driver = executor.driver, timed
        try:
            for _ in range(repeats + 1):
                runs.append([])
                model._start(tuple(args), dict(kwargs), wait=True)
        finally:
            executor.driver = usual
    alike = [[time for _, time in run] for run in runs[1:] if len(run) == len(runs[-1])]
    return [
        Timing(
            dispatch.node.op if dispatch.node else "(transfer)",
            dispatch.shader.name,
            dispatch.node.scope if dispatch.node else "",
            dispatch.groups,
            _bytes(dispatch),
            float(time),
        )
        for (dispatch, _), time in zip(runs[-1], np.median(alike, axis=0), strict=True)
    ]


def _bytes(dispatch: Dispatch) -> int:
    return sum(
        tensor.itemsize * math.prod(size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
        for tensor in (*dispatch.reads, *dispatch.writes)
    )


def _time(executor: Executor, plan: Plan, recording: Recording, slot: Slot) -> list[float]:
    device, count = executor.resident.device, len(plan.dispatches) + 1
    info = vk.struct("VkQueryPoolCreateInfo", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
    pool = vk.create("vkCreateQueryPool", "VkQueryPool", device.handle, info)
    ticks = np.zeros(count, np.uint64)
    try:
        with closing(Commands(device)) as commands:
            lib.vkCmdResetQueryPool(commands.handle, pool, 0, count)
            for number, dispatch in enumerate([None, *plan.dispatches]):
                if dispatch:
                    recording.record(commands, dispatch)
                commands.barrier()
                lib.vkCmdWriteTimestamp(commands.handle, lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, number)
            commands.end()
            slot.fence.submit(commands)
            slot.fence.wait()
        flags = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT
        vk.call("vkGetQueryPoolResults", device.handle, pool, 0, count, ticks.nbytes, ffi.from_buffer(ticks), 8, flags)
    finally:
        lib.vkDestroyQueryPool(device.handle, pool, vk.NULL)
    elapsed = np.diff(ticks) & np.uint64(2**device.physical.timestamp_bits - 1)
    return (elapsed * (device.physical.timestamp_ns / 1000)).tolist()
