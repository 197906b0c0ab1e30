"""A partition at one set of shapes: scheduled, given memory, and ready to record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.report import describe
from vkcore.runtime.planning import arena
from vkcore.runtime.planning.lowering import Lowered
from vkcore.runtime.planning.schedule import schedule
from vkcore.runtime.resident import Resident
from vkcore.runtime.vulkan.commands import Commands
from vkcore.runtime.vulkan.memory import Buffer, aligned

Locate = Callable[[Storage], tuple[Buffer, int]]


class Plan:
    def __init__(self, lowered: Lowered, resident: Resident) -> None:
        self.inputs, self.outputs, self.status = lowered.inputs, lowered.outputs, lowered.status
        self.levels = schedule(lowered.dispatches, resident.status)
        self.dispatches = [dispatch for level in self.levels for dispatch in level]
        self.writes_state = any(_writes_state(dispatch) for dispatch in self.dispatches)
        self.spans = arena.lifetimes(self.levels)
        limit, guard = resident.device.physical.max_allocation, resident.guard
        self.arena = arena.place(self.spans, limit, guard)
        # All that crosses to and from the host is live at once.
        staged = [*self.inputs, *self.outputs, *([self.status] if self.status else [])]
        self.staging = arena.place({tensor.storage: (0, 0) for tensor in staged}, limit, guard)
        self.arena_sizes, self.staging_sizes = _block_sizes(self.arena, guard), _block_sizes(self.staging, guard)
        self.recordings: dict[int, Recording] = {}  # by staging slot

    def explain_fault(self, word: int, value: int) -> tuple[str, bool]:
        """The message for a status word, and whether a buffer may have been written in spite of it."""
        if (number := ~word & 0xFFFFFFFF) >= len(self.dispatches):
            return "A shader wrote over the fault status. Load with check=True to find it.", self.writes_state
        failed = self.dispatches[number]
        depth = next(number for number, level in enumerate(self.levels) if failed in level)
        written = any(
            _writes_state(dispatch) and not (dispatch.guarded and number > depth)
            for number, level in enumerate(self.levels)
            for dispatch in level
        )
        where = f"{describe(failed.node)}: " if failed.node else ""
        return f"{where}{failed.fault.replace('{}', str(value))}.", written

    def forget_recordings(self) -> None:
        while self.recordings:
            self.recordings.popitem()[1].close()


class Recording:
    """A plan with real addresses. `record` puts its dispatches into any command buffer."""

    def __init__(self, plan: Plan, resident: Resident, locate: Locate) -> None:
        self._device, self._status = resident.device, resident.status.storage.address
        self._locate = locate
        self._numbers = {dispatch: number for number, dispatch in enumerate(plan.dispatches)}
        self._tables: Buffer | None = None
        self._table_offsets: dict[int, int] = {}
        self.commands: Commands | None = None
        self.barriers_before: list[int] = []  # for each dispatch, as recorded
        # The plan's inputs, outputs and status, as arrays in the staging buffer.
        self.inputs: list[np.ndarray] = []
        self.outputs: list[np.ndarray] = []
        self.status: Any = None
        self._pipelines = self._device.pipelines.prepare(plan.dispatches)
        try:
            self._upload_tables(plan, resident)
            self.commands = Commands(self._device)
            for number, level in enumerate(plan.levels):
                if number:
                    self.commands.barrier()
                for dispatch in level:
                    self.barriers_before.append(self.commands.barriers)
                    self.record(self.commands, dispatch)
            self.commands.end()
        except BaseException:
            resident.transfer.abandon()
            self.close()
            raise

    def address(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if item.storage.address:
                return item.storage.address + item.offset * item.itemsize
            buffer, offset = self._locate(item.storage)
            return buffer.address + offset + item.offset * item.itemsize
        if isinstance(item, list | tuple):
            return self._tables.address + self._table_offsets[id(item)] if self._tables else 0
        return 0 if item is None else item

    def record(self, commands: Commands, dispatch: Dispatch) -> None:
        interface, limit = dispatch.shader.interface, self._device.physical.max_groups
        params = [self.address(dispatch.params[name]) for name in interface.params[3:]]
        for first in range(0, dispatch.groups, limit):
            push = interface.layout.pack(self._status, first, self._numbers[dispatch], *params)
            commands.dispatch(self._pipelines[dispatch], push, min(limit, dispatch.groups - first))

    def close(self) -> None:
        for owned in (self.commands, self._tables):
            if owned:
                owned.close()

    def _upload_tables(self, plan: Plan, resident: Resident) -> None:
        offsets: dict[bytes, int] = {}
        size = 0
        for dispatch in plan.dispatches:
            for item in dispatch.params.values():
                if isinstance(item, list | tuple):
                    if any(isinstance(entry, Tensor) for entry in item):
                        table = np.array([self.address(entry) for entry in item], np.uint64).tobytes()
                    else:
                        table = np.array(item, np.int64).astype(np.uint32).tobytes()
                    table += bytes(-len(table) % 16)
                    if table not in offsets:
                        offsets[table], size = size, size + len(table)
                    self._table_offsets[id(item)] = offsets[table]
        if size:
            self._tables = Buffer(self._device, size)
            resident.transfer.upload(self._tables, 0, [np.frombuffer(b"".join(offsets), np.uint8)])
            resident.transfer.flush()


def _writes_state(dispatch: Dispatch) -> bool:
    return any(tensor.storage.kind == "state" for tensor in dispatch.writes)


def _block_sizes(places: dict[Storage, tuple[int, int]], guard: int) -> list[int]:
    sizes = [0] * (1 + max((block for block, _ in places.values()), default=-1))
    for storage, (block, offset) in places.items():
        sizes[block] = max(sizes[block], offset + aligned(max(storage.size, 1)) + guard)
    return sizes
