"""Runs a model's partitions: keeps their plans, the arena, and two staging slots so that a call can be queued."""

from __future__ import annotations

import struct
from collections import OrderedDict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Value
from vkcore.runtime.commands import Fence
from vkcore.runtime.lowering import lower
from vkcore.runtime.memory import Buffer, require_room
from vkcore.runtime.partition import Partition
from vkcore.runtime.plan import Plan, Recording
from vkcore.runtime.resident import Resident

_PLANS_KEPT = 16  # for each partition
Host = MutableMapping[Value, Any]


class Fault(VkcoreError):
    """A shader reported an error."""

    def __init__(self, message: str, wrote_state: bool) -> None:
        super().__init__(message)
        self.wrote_state = wrote_state


@dataclass(eq=False)
class Flight:
    """One submitted run of a partition. Landing it puts the outputs into `host`, or sets `error`."""

    partition: Partition
    plan: Plan
    slot: Slot
    host: Host
    error: Fault | None = None


@dataclass(eq=False)
class Slot:
    index: int
    fence: Fence
    staging: list[Buffer] = field(default_factory=list)


# Runs a recording in place of the plain replay, and waits for it: for checking and profiling.
Driver = Callable[["Executor", Plan, Recording, Slot], None]


class Executor:
    def __init__(self, resident: Resident) -> None:
        self.resident = resident
        self.driver: Driver | None = None
        self.recordings_made = 0
        self.arena: list[Buffer] = []
        self._slots = [Slot(index, Fence(resident.device)) for index in range(2)]
        self._flights: list[Flight] = []
        self._plans: dict[Partition, OrderedDict[Any, Plan]] = {}

    @property
    def device_bytes(self) -> int:
        return sum(buffer.size for buffer in (*self.resident.blocks, *self.arena))

    def launch(self, partition: Partition, host: Host) -> Flight:
        if len(self._flights) == len(self._slots):
            self.land(self._flights[0])
        slot = self._slots[1 - self._flights[0].slot.index if self._flights else 0]
        plan = self._plan(partition, host)
        recording = plan.recordings.get(slot.index) or self._record(plan, slot)
        slot.fence.wait()
        for value, tensor in zip(partition.inputs, plan.inputs, strict=True):
            try:
                self._staged(plan, slot, tensor)[...] = host[value]
            except OverflowError:
                raise VkcoreError(f"The integer {host[value]} does not fit in 64 bits.") from None
        flight = Flight(partition, plan, slot, host)
        if self.driver:
            self.land_all()
            self.driver(self, plan, recording, slot)
        else:
            assert recording.commands
            slot.fence.submit(recording.commands)
        self._flights.append(flight)
        return flight

    def land(self, flight: Flight) -> None:
        """Wait for `flight` and for those before it."""
        while flight in self._flights:
            first = self._flights[0]
            plan, slot = first.plan, first.slot
            slot.fence.wait()
            word, value = (0, 0) if plan.status is None else self._staged(plan, slot, plan.status).tolist()
            if word:
                self._fail(first, word, value)
                continue
            for output, tensor in zip(first.partition.outputs, plan.outputs, strict=True):
                first.host[output] = self._staged(plan, slot, tensor).copy()
            self._flights.pop(0)

    def land_all(self) -> None:
        if self._flights:
            self.land(self._flights[-1])

    def locate(self, plan: Plan, slot: Slot, storage: Storage) -> tuple[Buffer, int]:
        if storage in self.resident.places:
            return self.resident.places[storage]
        blocks, places = (self.arena, plan.arena) if storage.kind == "arena" else (slot.staging, plan.staging)
        block, offset = places[storage]
        return blocks[block], offset

    def close(self) -> None:
        for slot in self._slots:
            if not self.resident.device.is_lost:
                slot.fence.wait()
        self._forget_recordings()
        for slot in self._slots:
            for owned in (slot.fence, *slot.staging):
                owned.close()
        for buffer in self.arena:
            buffer.close()
        self.resident.close()

    def _fail(self, flight: Flight, word: int, value: int) -> None:
        """The fault stays raised until it is cleared here, so the calls queued behind `flight` fail with it."""
        message, wrote_state = flight.plan.explain_fault(word, value)
        flight.error = Fault(message, wrote_state)
        for later in self._flights[1:]:
            later.slot.fence.wait()
            later.error = Fault(f"A call queued before this one failed: {message}", later.plan.writes_state)
        self.resident.clear_fault()
        self._flights.clear()

    def _staged(self, plan: Plan, slot: Slot, tensor: Tensor) -> np.ndarray:
        block, offset = plan.staging[tensor.storage]
        return np.ndarray(tensor.shape, NUMPY[tensor.dtype], slot.staging[block].array, offset)

    def _plan(self, partition: Partition, host: Host) -> Plan:
        shapes = [host[value].shape for value in partition.inputs if not value.is_scalar]
        # By repr, which tells -0.0 from 0.0 and finds NaN equal to itself.
        key = (*shapes, *[repr(host[value]) for value in partition.scalars])
        plans = self._plans.setdefault(partition, OrderedDict())
        if key in plans:
            plans.move_to_end(key)
            return plans[key]
        plans[key] = Plan(lower(partition, self.resident, host), self.resident)
        if len(plans) > _PLANS_KEPT:
            self._settle()
            plans.popitem(last=False)[1].forget_recordings()
        return plans[key]

    def _record(self, plan: Plan, slot: Slot) -> Recording:
        growth = sum(plan.arena_sizes) - sum(buffer.size for buffer in self.arena)
        require_room(self.resident.device, growth)
        self._grow(self.arena, plan.arena_sizes, mapped=False)
        self._grow(slot.staging, plan.staging_sizes, mapped=True)
        try:
            recording = Recording(plan, self.resident, lambda storage: self.locate(plan, slot, storage))
        except (struct.error, OverflowError) as error:
            raise VkcoreError(f"An op's argument does not fit its shader's parameter: {error}.") from error
        plan.recordings[slot.index] = recording
        self.recordings_made += 1
        return recording

    def _grow(self, blocks: list[Buffer], sizes: list[int], mapped: bool) -> None:
        device = self.resident.device
        for number, size in enumerate(sizes):
            if number < len(blocks) and blocks[number].size >= size:
                continue
            if number < len(blocks):
                self._settle()
                self._forget_recordings()
                while len(blocks) > number:
                    blocks.pop().close()
            # Some slack, so that sizes that creep up do not move the arena on every call.
            roomy = min(size + min(max(size // 4, 1 << 16), 16 << 20), device.physical.max_allocation)
            blocks.append(Buffer(device, max(size, roomy), mapped=mapped))

    def _settle(self) -> None:
        for slot in self._slots:
            slot.fence.wait()

    def _forget_recordings(self) -> None:
        for plans in self._plans.values():
            for plan in plans.values():
                plan.forget_recordings()
