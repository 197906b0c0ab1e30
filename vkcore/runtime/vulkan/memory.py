"""Buffers with their own device memory."""

from __future__ import annotations

from enum import Enum

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.vk import ffi, lib

ALIGNMENT = 256
_LOCAL, _CACHED = lib.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, lib.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_MAPPABLE = lib.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | lib.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
_USAGE = (
    lib.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | lib.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)


class Home(Enum):
    """Where a buffer's memory is: the property flags that it must have, and those that it should have."""

    DEVICE = 0, _LOCAL
    HOST = _MAPPABLE, _CACHED  # the host reads and writes it, and the device reaches it over the bus
    UPLOAD = _MAPPABLE, _LOCAL  # the host only writes it, so it should lie in the device's own memory


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def too_little_memory(device: Device, needed: int, free: int | None = None) -> VkcoreError:
    left = "less" if free is None else f"{free / 2**20:,.0f} MiB"
    return VkcoreError(
        f"This needs {needed / 2**20:,.0f} MiB more of device memory, and {device.physical.name} has {left} left. "
        "Use smaller inputs, precision='fp16' or quantized weights, or close other models."
    )


def require_room(device: Device, size: int, heap: int | None = None) -> None:
    """Some drivers grant any allocation and die later, so compare with the heap's size first."""
    physical = device.physical
    heap = physical.heap_sizes.index(physical.memory_bytes) if heap is None else heap
    free = physical.heap_sizes[heap] - device.heap_use[heap]
    if size > free:
        raise too_little_memory(device, size, free)


class Buffer:
    """One allocation. If the host can reach its memory, `array` shows it."""

    def __init__(self, device: Device, size: int, home: Home = Home.DEVICE) -> None:
        self._device, self.size = device, aligned(max(size, 1))
        self.handle = self._memory = vk.NULL
        self.array = np.empty(0, np.uint8)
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
        required, liked = home.value
        types = physical.memory_types
        usable = [
            n for n, (flags, _) in enumerate(types) if needs.memoryTypeBits >> n & 1 and flags & required == required
        ]
        if home is Home.UPLOAD:  # many cards let the host reach only 256 MiB of their memory, and share that out
            free = [size - used for size, used in zip(physical.heap_sizes, device.heap_use, strict=True)]
            usable = [n for n in usable if 8 * self.size <= free[types[n][1]] or not types[n][0] & _LOCAL] or usable
        chosen = min(usable, key=lambda n: not types[n][0] & liked)
        self._heap = types[chosen][1]
        flags = vk.struct("VkMemoryAllocateFlagsInfo", flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = vk.struct("VkMemoryAllocateInfo", pNext=flags, allocationSize=needs.size, memoryTypeIndex=chosen)
        with device.lock:
            require_room(device, self.size, self._heap)
            if device.allocations >= physical.max_allocation_count:
                raise VkcoreError(
                    f"{physical.name} allows {physical.max_allocation_count:,} allocations, and all are in use. "
                    "Close other models."
                )
            try:
                self._memory = vk.create("vkAllocateMemory", "VkDeviceMemory", device.handle, info)
            except vk.VulkanError as error:
                if error.result == lib.VK_ERROR_OUT_OF_DEVICE_MEMORY:
                    raise too_little_memory(device, self.size) from error
                raise
            device.heap_use[self._heap] += self.size
            device.allocations += 1
        vk.call("vkBindBufferMemory", device.handle, self.handle, self._memory, 0)
        if required:
            pointer = ffi.new("void**")
            vk.call("vkMapMemory", device.handle, self._memory, 0, self.size, 0, pointer)
            self.array = np.frombuffer(ffi.buffer(pointer[0], self.size), np.uint8)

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
