"""Gives tensors places on the device that they keep until all are freed together."""

from __future__ import annotations

from contextlib import closing

from vkcore.kernel.tensor import Storage, Tensor
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.memory import ALIGNMENT, Buffer, aligned
from vkcore.runtime.vulkan.transfer import Transfer

GUARD_BYTES = 256  # the spare bytes on each side of a tensor, in which the checking mode looks for overruns
POISON = 0xFFFFFFFF  # NaN in every float type
_BLOCK_BYTES = 1 << 30
Place = tuple[Buffer, int]


class Blocks:
    def __init__(self, device: Device, guard: int, sizes: list[int]) -> None:
        """`sizes` estimates the tensors to come, so that little memory is allocated in vain."""
        self._device, self._guard = device, guard
        self._expected = sum(size + ALIGNMENT + 2 * guard for size in sizes)
        self._used = 0  # bytes of the last block
        self.buffers: list[Buffer] = []
        self.places: dict[Storage, Place] = {}

    def place(self, tensor: Tensor) -> Place:
        size = aligned(tensor.storage.size + 1) + 2 * self._guard
        if not self.buffers or self._used + size > self.buffers[-1].size:
            self._add_block(max(size, min(self._expected, _BLOCK_BYTES, self._device.physical.max_allocation)))
        self.places[tensor.storage] = self.buffers[-1], self._used + self._guard
        self._used, self._expected = self._used + size, self._expected - size
        return self.places[tensor.storage]

    def close(self) -> None:
        while self.buffers:
            self.buffers.pop().close()

    def _add_block(self, size: int) -> None:
        self.buffers.append(block := Buffer(self._device, size))
        self._used = 0
        if self._guard:
            with closing(Transfer(self._device, 0)) as transfer:
                transfer.fill(block, 0, block.size, POISON)
                transfer.flush()
