"""What a model keeps on the device for its whole life: weights, mutable buffers and the fault status."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.call import COUNTERS
from vkcore.kernel.features import Features
from vkcore.kernel.resize import blamed_on
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.arrays import byte_chunks, is_filled
from vkcore.program.dtypes import ITEMSIZE, NAMES, NUMPY
from vkcore.program.graph import Value
from vkcore.runtime.planning.partition import Kernel, Partition
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.memory import Buffer, aligned, require_room
from vkcore.runtime.vulkan.transfer import Transfer

POISON = 0xFFFFFFFF  # NaN in every float type
_BLOCK_BYTES = 1 << 30
Progress = Callable[[int, int], None]


class Resident:
    def __init__(self, device: Device, features: Features, half: bool, guard: int) -> None:
        self.device, self.features, self.half, self.guard = device, features, half, guard
        self.weights: dict[tuple[Value, Any], Tensor] = {}  # by constant and packing function
        self.buffers: dict[Value, Tensor] = {}
        self.status = Tensor.allocate((2,), "int64", "control")
        self.counters = Tensor.allocate((COUNTERS,), "int32", "control")
        self.places: dict[Storage, tuple[Buffer, int]] = {}
        self.blocks: list[Buffer] = []
        self._owned = ExitStack()

    def load(self, partitions: Iterable[Partition], progress: Progress | None) -> None:
        constants: dict[tuple[Value, Any], Kernel] = {}
        buffers: list[Value] = []
        for partition in partitions:
            buffers += partition.updates
            for kernel in partition.kernels:
                for position, pack in kernel.impl.packs.items():
                    constants[kernel.node.args[position], pack] = kernel
        total = sum(_size(value) for value in (*buffers, *(value for value, _ in constants)))
        require_room(self.device, total)
        self._left = total + (len(constants) + len(buffers) + 2) * (256 + 2 * self.guard) + 4 * COUNTERS
        self._used = 0
        with closing(Transfer(self.device, total)) as transfer:
            done = 0
            for (value, pack), kernel in constants.items():
                assert value.data is not None
                with blamed_on(kernel.node, kernel.plugin):
                    packed = pack(value.data.astype(NUMPY[value.dtype], copy=False))
                    tensor = self._allocate(Tensor.allocate(packed.shape, NAMES[packed.dtype], "weight"))
                self.weights[value, pack] = tensor
                transfer.upload(*self.places[tensor.storage], byte_chunks(packed))
                done += _size(value)
                if progress:
                    progress(done, total)
            transfer.flush()
        for value in buffers:
            try:
                self.buffers[value] = self._allocate(Tensor.allocate(value.shape, value.dtype, "state"))  # type: ignore[arg-type]
            except ValueError as error:
                raise VkcoreError(f"Buffer {value.name} is too large: {error}.") from error
        self._allocate(self.status)
        self._allocate(self.counters)
        # The checking mode reads everything back, so it wants a larger staging buffer.
        self.transfer = self._owned.enter_context(closing(Transfer(self.device, (1 << 20) + total * bool(self.guard))))
        self.reset()
        if progress:
            progress(total, total)

    def reset(self) -> None:
        for value, tensor in self.buffers.items():
            assert value.data is not None
            place = self.places[tensor.storage]
            if is_filled(value.data) and not any(value.data.flat[0].tobytes()):
                self.transfer.fill(*place, tensor.storage.size)
            else:
                self.transfer.upload(*place, byte_chunks(value.data, NUMPY[value.dtype]))
        self.clear_fault()

    def clear_fault(self) -> None:
        for tensor in (self.status, self.counters):
            self.transfer.fill(*self.places[tensor.storage], tensor.storage.size)
        self.transfer.flush()

    def read(self, value: Value) -> np.ndarray:
        tensor = self.buffers[value]
        content = np.empty(tensor.storage.size, np.uint8)
        self.transfer.download([(*self.places[tensor.storage], content)])
        return content.view(NUMPY[tensor.dtype]).reshape(tensor.shape)

    def close(self) -> None:
        self._owned.close()

    def _allocate(self, tensor: Tensor) -> Tensor:
        size = aligned(tensor.storage.size + 1) + 2 * self.guard
        if not self.blocks or self._used + size > self.blocks[-1].size:
            wanted = max(size, min(self._left, _BLOCK_BYTES, self.device.physical.max_allocation))
            self.blocks.append(self._owned.enter_context(closing(Buffer(self.device, wanted))))
            self._used = 0
            if self.guard:
                with closing(Transfer(self.device, 0)) as transfer:
                    transfer.fill(self.blocks[-1], 0, self.blocks[-1].size, POISON)
                    transfer.flush()
        self.places[tensor.storage] = self.blocks[-1], self._used + self.guard
        tensor.storage.address = self.blocks[-1].address + self._used + self.guard
        self._used, self._left = self._used + size, self._left - size
        return tensor


def _size(value: Value) -> int:
    assert value.data is not None
    return value.data.size * ITEMSIZE[value.dtype]
