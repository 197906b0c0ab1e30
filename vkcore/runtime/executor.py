"""Runs a model's partitions: keeps their plans, the arena, and two staging slots so that a call can be queued."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Value
from vkcore.runtime.planning.lowering import lower
from vkcore.runtime.planning.partition import Partition
from vkcore.runtime.planning.plan import Plan, Recording
from vkcore.runtime.resident import Resident
from vkcore.runtime.vulkan.commands import Fence
from vkcore.runtime.vulkan.memory import Buffer, require_room

_PLANS_KEPT = 32  # for each partition
_CLOSING_SLICES = 5  # how long closing waits for the device before it leaves the rest to a thread
Host = MutableMapping[Value, Any]


class Fault(VkcoreError):
    """A shader reported an error."""

    def __init__(self, message: str, wrote_state: bool) -> None:
        super().__init__(message)
        self.wrote_state = wrote_state


@dataclass(eq=False, repr=False)  # its arrays show memory that closing frees
class Flight:
    """One submitted run of a partition. Landing it puts the outputs into `host`, or sets `error`."""

    partition: Partition
    plan: Plan
    slot: Slot
    host: Host
    outputs: list[np.ndarray]  # in the slot's staging buffer
    status: np.ndarray | None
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
        self._plans: dict[Partition, OrderedDict[Any, Plan]] = defaultdict(OrderedDict)

    @property
    def device_bytes(self) -> int:
        return sum(buffer.size for buffer in (*self.resident.blocks, *self.arena))

    def launch(self, partition: Partition, host: Host) -> Flight:
        flights = self._flights
        if len(flights) == len(self._slots):
            self.land(flights[0])
        slot = self._slots[1 - flights[0].slot.index if flights else 0]
        plan = self._plan(partition, host)
        recording = plan.recordings.get(slot.index) or self._record(plan, slot)
        slot.fence.wait()
        for value, staged in zip(partition.inputs, recording.inputs, strict=True):
            staged[...] = host[value]
        flight = Flight(partition, plan, slot, host, recording.outputs, recording.status)
        if self.driver:
            self.land_all()
            self.driver(self, plan, recording, slot)
        else:
            assert recording.commands
            slot.fence.submit(recording.commands)
        flights.append(flight)
        return flight

    def land(self, flight: Flight) -> None:
        """Wait for `flight` and for those before it."""
        while flight in self._flights:
            first = self._flights[0]
            first.slot.fence.wait()
            if first.status is not None and first.status[0]:
                self._fail(first, *first.status.tolist())
                continue
            for output, staged in zip(first.partition.outputs, first.outputs, strict=True):
                first.host[output] = staged.copy()
            self._flights.pop(0)

    def recover(self) -> None:
        """After an interruption at any point: let the device finish, and clear what an abandoned call left there."""
        self.resident.transfer.abandon()
        self.land_all()
        self._settle()
        self._forget_recordings()
        self.resident.clear_fault()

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
        """Returns promptly even if the device is still at work, as it is after Ctrl-C."""
        if all(slot.fence.drain(_CLOSING_SLICES) for slot in self._slots):
            self._free()
        else:
            threading.Thread(target=self._free, name="vkcore-close", daemon=True).start()

    def _free(self) -> None:
        for slot in self._slots:
            slot.fence.close()
        self._flights.clear()
        self._forget_recordings()
        self._plans.clear()
        self.resident.close()
        for buffer in (*self.arena, *(buffer for slot in self._slots for buffer in slot.staging)):
            buffer.close()

    def _fail(self, flight: Flight, word: int, value: int) -> None:
        """The fault stays raised until it is cleared here, so the calls queued behind `flight` fail with it."""
        message, wrote_state = flight.plan.explain_fault(word, value)
        flight.error = Fault(message, wrote_state)
        for later in self._flights[1:]:
            later.slot.fence.wait()
            later.error = Fault(f"A call queued before this one failed: {message}", later.plan.writes_state)
        self._flights.clear()
        self.resident.clear_fault()

    def _staged(self, plan: Plan, slot: Slot, tensor: Tensor) -> np.ndarray:
        block, offset = plan.staging[tensor.storage]
        return np.ndarray(tensor.shape, NUMPY[tensor.dtype], slot.staging[block].array, offset)

    def _plan(self, partition: Partition, host: Host) -> Plan:
        shapes = [host[value].shape for value in partition.inputs if not value.is_scalar]
        # By repr, which tells -0.0 from 0.0 and finds NaN equal to itself.
        key = (*shapes, *[repr(host[value]) for value in partition.scalars])
        plans = self._plans[partition]
        if key in plans:
            plans.move_to_end(key)
            return plans[key]
        plans[key] = Plan(lower(partition, self.resident, host), self.resident)
        if len(plans) > _PLANS_KEPT:
            plans.popitem(last=False)[1].forget_recordings()
        return plans[key]

    def _record(self, plan: Plan, slot: Slot) -> Recording:
        device = self.resident.device
        if 2 * device.allocations > device.physical.max_allocation_count:  # a recording may hold one
            self._forget_recordings()
        growth = sum(plan.arena_sizes) - sum(buffer.size for buffer in self.arena)
        require_room(device, growth)
        self._grow(self.arena, plan.arena_sizes, mapped=False)
        self._grow(slot.staging, plan.staging_sizes, mapped=True)
        try:
            recording = Recording(plan, self.resident, lambda storage: self.locate(plan, slot, storage))
        except (struct.error, OverflowError, TypeError, ValueError) as error:
            raise VkcoreError(f"An op's argument does not fit its shader's parameter: {error}.") from error
        recording.inputs = [self._staged(plan, slot, tensor) for tensor in plan.inputs]
        recording.outputs = [self._staged(plan, slot, tensor) for tensor in plan.outputs]
        recording.status = plan.status and self._staged(plan, slot, plan.status)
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
