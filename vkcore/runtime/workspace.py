"""All the device memory that a model's calls use, and where each storage lies in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from vkcore.kernel.dispatcher import COUNTERS
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.arrays import byte_chunks, is_filled
from vkcore.program.dtypes import NUMPY
from vkcore.runtime.memory import heap
from vkcore.runtime.memory.blocks import Blocks, Place
from vkcore.runtime.memory.state import State
from vkcore.runtime.memory.weights import Weights
from vkcore.runtime.planning.plan import Plan
from vkcore.runtime.vulkan.commands import Commands, Fence
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import Home
from vkcore.runtime.vulkan.memory import Buffer, require_room
from vkcore.runtime.vulkan.pool import Pool
from vkcore.runtime.vulkan.transfer import Transfer

_TABLE_BLOCK_BYTES = 256 << 10


@dataclass(eq=False)
class Slot:
    """What one call in progress has to itself. A model has two, so that a second call can queue behind the first."""

    index: int
    fence: Fence
    # The blocks that hold each kind of storage. Both slots have the same "arena", since their calls run in turn.
    blocks: dict[str, list[Buffer]]
    # The memory of the call's DeviceTensors. Holding it here keeps it alive for as long as the device may use it.
    external: dict[Storage, heap.Allocation] = field(default_factory=dict)
    # `fence` is that of a call's last piece, and these are those of the pieces before it.
    earlier_fences: list[Fence] = field(default_factory=list)

    def submit(self, device: Device, pieces: Sequence[Commands], is_paced: bool) -> None:
        """If `is_paced`, the device is given only two pieces at a time, so that Ctrl-C can keep the rest from it."""
        while len(self.earlier_fences) < len(pieces) - 1:
            self.earlier_fences.append(Fence(device))
        fences = [*self.earlier_fences[: len(pieces) - 1], self.fence]
        for number, (fence, commands) in enumerate(zip(fences, pieces, strict=True)):
            if is_paced and number >= 2:
                fences[number - 2].wait()
            fence.submit(commands)

    def wait(self) -> None:
        """For all that was submitted, even of a call that was interrupted between its pieces."""
        for fence in (self.fence, *self.earlier_fences):
            fence.wait()

    def drain(self, slices: float = math.inf) -> bool:
        """As `Fence.drain`, for all that was submitted. The latest fence comes first, as it implies the others."""
        return all(fence.drain(slices) for fence in (self.fence, *reversed(self.earlier_fences)))


class Workspace:
    def __init__(self, device: Device, state: State, guard: int) -> None:
        self.device, self.state, self.guard = device, state, guard
        self.status = Tensor.allocate((2,), "int64", "control")
        self.counters = Tensor.allocate((COUNTERS,), "int32", "control")
        self.weights = Weights(device, guard)
        self._changing = [*state.tensors.values(), self.status, self.counters]
        self.blocks = Blocks(device, guard, [tensor.storage.size for tensor in self._changing])
        self.places: dict[Storage, Place] = {}  # of the storages that never move: weights, buffers and the status
        self.arena: list[Buffer] = []
        self.tables = Pool(device, _TABLE_BLOCK_BYTES, Home.UPLOAD)
        self.slots: list[Slot] = []
        # The checking mode reads the inputs back, which would be very slow from the device's memory.
        self._homes = {"arena": Home.DEVICE, "input": Home.HOST if guard else Home.UPLOAD, "output": Home.DOWNLOAD}
        if guard:  # It also compares all memory in place, between the dispatches.
            self._homes["output"] = Home.HOST
        self._addresses: dict[Storage, int] = {}
        self._transfer: Transfer | None = None

    def allocate(self) -> None:
        """Place the mutable buffers and set their first values. The weights must have been loaded."""
        require_room(self.device, sum(tensor.storage.size for tensor in self.state.tensors.values()))
        for tensor in self._changing:
            self.blocks.place(tensor)
        self.places = self.weights.places | self.blocks.places
        self._addresses = {storage: block.address + offset for storage, (block, offset) in self.places.items()}
        for index in range(2):
            self.slots.append(Slot(index, Fence(self.device), {"arena": self.arena, "input": [], "output": []}))
        # The checking mode reads everything back, so it wants a larger staging buffer.
        self._transfer = Transfer(self.device, (1 << 20) + self.device_bytes * bool(self.guard))
        self.reset()

    @property
    def transfer(self) -> Transfer:
        assert self._transfer
        return self._transfer

    @property
    def device_bytes(self) -> int:
        return sum(buffer.size for buffer in (*self.weights.buffers, *self.blocks.buffers, *self.arena))

    def reset(self) -> None:
        for name, tensor in self.state.tensors.items():
            data, place = self.state.first_value(name), self.places[tensor.storage]
            if is_filled(data) and not any(data.flat[0].tobytes()):
                self.transfer.fill(*place, tensor.storage.size)
            else:
                self.transfer.upload(*place, byte_chunks(data, NUMPY[tensor.dtype]))
        self.clear_fault()

    def clear_fault(self) -> None:
        for tensor in (self.status, self.counters):
            self.transfer.fill(*self.places[tensor.storage], tensor.storage.size)
        self.transfer.flush()

    def read(self, tensor: Tensor) -> np.ndarray:
        content = np.empty(tensor.storage.size, np.uint8)
        self.transfer.download([(*self.places[tensor.storage], content)])
        return content.view(NUMPY[tensor.dtype]).reshape(tensor.shape)

    def write(self, tensor: Tensor, content: np.ndarray | heap.Allocation) -> None:
        """`tensor` is a buffer, or a dense part of one."""
        (block, offset), (start, end) = self.places[tensor.storage], tensor.extent
        if isinstance(content, np.ndarray):
            self.transfer.upload(block, offset + start, byte_chunks(content))
        elif end > start:
            self.transfer.copy(*content.place, block, offset + start, end - start)
        self.transfer.flush()

    def make_room(self, plan: Plan, slot: Slot, before_moving: Callable[[], None]) -> None:
        """Grow the arena and the slot's staging buffers to fit the plan. `before_moving` runs before any is freed."""
        require_room(self.device, sum(plan.placements["arena"].sizes) - sum(buffer.size for buffer in self.arena))
        for kind, (_, sizes) in plan.placements.items():
            blocks = slot.blocks[kind]
            for number, size in enumerate(sizes):
                if number < len(blocks) and blocks[number].size >= size:
                    continue
                if number < len(blocks):
                    before_moving()
                    while len(blocks) > number:
                        blocks.pop().close()
                # The slack keeps sizes that creep up from moving the memory on every call.
                roomy = min(size + min(max(size // 4, 1 << 16), 16 << 20), self.device.physical.max_allocation)
                blocks.append(Buffer(self.device, max(size, roomy), self._homes[kind]))

    def addresses(self, plan: Plan, slot: Slot) -> dict[Storage, int]:
        found = self._addresses.copy()
        for kind, (places, _) in plan.placements.items():
            blocks = slot.blocks[kind]
            for storage, (block, offset) in places.items():
                found[storage] = blocks[block].address + offset
        return found

    def locate(self, plan: Plan, slot: Slot, storage: Storage) -> Place:
        if storage in self.places:
            return self.places[storage]
        if storage in slot.external:
            return slot.external[storage].place
        block, offset = plan.placements[storage.kind].places[storage]
        return slot.blocks[storage.kind][block], offset

    def close(self) -> None:
        """Waits for the device to finish with the memory, and frees it."""
        for slot in self.slots:
            for fence in (slot.fence, *slot.earlier_fences):
                fence.close()
            slot.external = {}
        if self._transfer:
            self._transfer.close()
        for owner in (self.tables, self.blocks, self.weights):
            owner.close()
        for buffer in [buffer for slot in self.slots for blocks in slot.blocks.values() for buffer in blocks]:
            buffer.close()
        heap.release_unused(self.device)
