"""Buffers with their own device memory."""

from __future__ import annotations

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import COHERENT, LOCAL, VISIBLE, Home, ranked_types
from vkcore.runtime.vulkan.vk import ffi, lib

ALIGNMENT = 256
_WHOLE = 2**64 - 1  # VK_WHOLE_SIZE
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def too_little_memory(device: Device, needed: int, free: int | None = None) -> VkcoreError:
    left = "less" if free is None else f"{free / 2**20:,.0f} MiB"
    return VkcoreError(
        f"This needs {needed / 2**20:,.0f} MiB more of device memory, and {device.physical.name} has {left} left. "
        "Use smaller inputs, precision='fp16' or quantized weights, or close other models."
    )


def require_room(device: Device, size: int) -> None:
    """Some drivers grant any allocation and die later, so compare with what is free first."""
    if size > 0 and size > (free := sum(map(device.free_bytes().__getitem__, device.physical.tensor_heaps))):
        raise too_little_memory(device, size, free)


class Buffer:
    """One allocation. If the host can reach its memory, `array` shows it."""

    def __init__(self, device: Device, size: int, home: Home = Home.DEVICE) -> None:
        self._device, self.size = device, aligned(max(size, 1))
        self.handle = self._memory = vk.NULL
        self.array = np.empty(0, np.uint8)
        self._stale = None  # the range to invalidate, if the memory is not coherent
        if self.size > device.physical.max_allocation:
            require_room(device, self.size)
            raise VkcoreError(
                f"A tensor needs {self.size / 2**20:,.0f} MiB of device memory in one piece, and "
                f"{device.physical.name} allows {device.physical.max_allocation / 2**20:,.0f} MiB. Use smaller sizes."
            )
        try:
            self._allocate(home)
        except BaseException:
            self.close()
            raise
        self.address: int = lib.vkGetBufferDeviceAddress(
            device.handle, vk.struct("VkBufferDeviceAddressInfo", buffer=self.handle)
        )

    def _allocate(self, home: Home) -> None:
        device, physical = self._device, self._device.physical
        info = vk.struct("VkBufferCreateInfo", size=self.size, usage=_USAGE)
        self.handle = vk.create("vkCreateBuffer", "VkBuffer", device.handle, info)
        needs = ffi.new("VkMemoryRequirements*")
        lib.vkGetBufferMemoryRequirements(device.handle, self.handle, needs)
        types = physical.memory_types
        usable = [n for n in ranked_types(types, home, physical.shares_memory) if needs.memoryTypeBits >> n & 1]
        if home is Home.DEVICE:
            usable = [n for n in usable if types[n][1] in physical.tensor_heaps] or usable
        with device.lock:
            free = device.free_bytes()
            if home is Home.UPLOAD:  # many cards let the host reach only 256 MiB of their memory, and share that out
                usable.sort(key=lambda n: bool(types[n][0] & LOCAL) and 8 * self.size > free[types[n][1]])
            by_heap = {types[n][1]: n for n in reversed(usable)}
            roomy = [n for n in usable if n in by_heap.values() and self.size <= free[types[n][1]]]
            if not roomy:
                raise too_little_memory(device, self.size, max(free[heap] for heap in by_heap))
            if device.allocations >= physical.max_allocation_count:
                raise VkcoreError(
                    f"{physical.name} allows {physical.max_allocation_count:,} allocations, and all are in use. "
                    "Close other models."
                )
            flags = self._take_memory(needs.size, roomy)
        vk.call("vkBindBufferMemory", device.handle, self.handle, self._memory, 0)
        if home is not Home.DEVICE:
            pointer = ffi.new("void**")
            vk.call("vkMapMemory", device.handle, self._memory, 0, _WHOLE, 0, pointer)
            self.array = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)
            if flags & (VISIBLE | COHERENT) == VISIBLE:
                self._stale = vk.struct("VkMappedMemoryRange", memory=self._memory, size=_WHOLE)

    def _take_memory(self, size: int, candidates: list[int]) -> int:
        """Allocate from the first of these memory types that the driver grants, and return its property flags."""
        device, refusal = self._device, None
        addressed = vk.struct("VkMemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        for chosen in candidates:
            flags, self._heap = device.physical.memory_types[chosen]
            info = vk.struct("VkMemoryAllocateInfo", pNext=addressed, allocationSize=size, memoryTypeIndex=chosen)
            try:
                self._memory = vk.create("vkAllocateMemory", "VkDeviceMemory", device.handle, info)
            except vk.VulkanError as error:
                if error.result != lib.VK_ERROR_OUT_OF_DEVICE_MEMORY:
                    raise
                refusal = error
                continue
            device.heap_use[self._heap] += self.size
            device.allocations += 1
            return flags
        raise too_little_memory(device, self.size) from refusal

    def refresh(self) -> None:
        """Make `array` show what the device has written. Only `Home.DOWNLOAD` needs this."""
        if self._stale:
            vk.call("vkInvalidateMappedMemoryRanges", self._device.handle, 1, self._stale)

    def close(self) -> None:
        """The device must be done with it."""
        self.array = np.empty(0, np.uint8)
        handle, memory, self.handle, self._memory = self.handle, self._memory, vk.NULL, vk.NULL
        lib.vkDestroyBuffer(self._device.handle, handle, vk.NULL)
        if memory != vk.NULL:
            lib.vkFreeMemory(self._device.handle, memory, vk.NULL)
            with self._device.lock:
                self._device.heap_use[self._heap] -= self.size
                self._device.allocations -= 1
