"""The checking mode: finds races and overruns, which no driver or validation layer sees on addressed memory."""

from __future__ import annotations

from contextlib import closing
from itertools import combinations

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Tensor
from vkcore.program.report import describe
from vkcore.runtime.commands import Commands
from vkcore.runtime.executor import Executor, Slot
from vkcore.runtime.memory import Buffer
from vkcore.runtime.plan import Plan, Recording
from vkcore.runtime.schedule import accesses

GUARD_BYTES = 256
_POISON = 0xFFFFFFFF  # NaN in every float type


def run_checked(executor: Executor, plan: Plan, recording: Recording, slot: Slot) -> None:
    """Run the plan one dispatch at a time, comparing memory before and after each."""
    _check_barriers(executor, plan, slot)
    resident, transfer = executor.resident, executor.resident.transfer
    watched = [(buffer, 0, size) for buffer, size in zip(executor.arena, plan.arena_sizes, strict=False)]
    for buffer, start, size in watched:
        transfer.fill(buffer, start, size, _POISON)
    watched += [(buffer, 0, size) for buffer, size in zip(slot.staging, plan.staging_sizes, strict=False)]
    watched += [(buffer, 0, buffer.size) for buffer in resident.blocks]

    def snapshot() -> list[np.ndarray]:
        return [
            b.array[start : start + size].copy() if len(b.array) else transfer.download(b, start, size)
            for b, start, size in watched
        ]

    for number, level in enumerate(plan.levels):
        transfer.flush()
        for storage, (first, _) in plan.spans.items():
            if first == number:
                transfer.fill(*executor.locate(plan, slot, storage), storage.size, _POISON)
        transfer.flush()
        before = snapshot()
        for dispatch in level:
            with closing(Commands(resident.device)) as commands:
                recording.record(commands, dispatch)
                commands.end()
                slot.fence.submit(commands)
                slot.fence.wait()
            after = snapshot()
            allowed = [*dispatch.writes, *([resident.status] if dispatch.fault else [])]
            for (buffer, _, _), old, new in zip(watched, before, after, strict=True):
                _check_writes(
                    dispatch, buffer, old, new, [(x, *executor.locate(plan, slot, x.storage)) for x in allowed]
                )
            before = after


def _name(dispatch: Dispatch) -> str:
    return f"shader {dispatch.shader.name}" + (f" of {describe(dispatch.node)}" if dispatch.node else "")


def _check_barriers(executor: Executor, plan: Plan, slot: Slot) -> None:
    """By final addresses, so that it checks the memory plan as well as the schedule."""
    for level in plan.levels:
        touched = []
        for dispatch in level:
            for access in accesses(dispatch, executor.resident.status):
                buffer, offset = executor.locate(plan, slot, access.storage)
                base = buffer.address + offset
                touched.append((dispatch, access._replace(start=base + access.start, end=base + access.end)))
        for (first, one), (second, other) in combinations(touched, 2):
            if first is not second and one.conflicts(other):
                raise VkcoreError(f"Missing barrier: {_name(first)} and {_name(second)} race on the same memory.")


def _check_writes(
    dispatch: Dispatch, buffer: Buffer, old: np.ndarray, new: np.ndarray, allowed: list[tuple[Tensor, Buffer, int]]
) -> None:
    def elements(memory: np.ndarray, tensor: Tensor, offset: int) -> np.ndarray:
        strides = [stride * tensor.itemsize for stride in tensor.strides]
        return np.ndarray(tensor.shape, f"u{tensor.itemsize}", memory, offset + tensor.extent[0], strides)

    for tensor, home, offset in allowed:
        if home is buffer and tensor.numel and tensor.storage.kind != "weight":
            elements(old, tensor, offset)[...] = elements(new, tensor, offset)
    if not np.array_equal(old.view(np.uint64), new.view(np.uint64)):
        count = int(np.count_nonzero(old != new))
        raise VkcoreError(f"Overrun: {_name(dispatch)} wrote {count} bytes outside the tensors that it declares.")
