"""Command buffers, and the fences that wait for them."""

from __future__ import annotations

from typing import Any

from vkcore.runtime import vk
from vkcore.runtime.device import Device
from vkcore.runtime.vk import ffi, lib

_COMPUTE, _TRANSFER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = lib.VK_ACCESS_TRANSFER_READ_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT
_BETWEEN_DISPATCHES = vk.struct(
    "VkMemoryBarrier", srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS
)
_AT_THE_END = vk.struct(
    "VkMemoryBarrier",
    srcAccessMask=lib.VK_ACCESS_SHADER_WRITE_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS | lib.VK_ACCESS_HOST_READ_BIT,
)


class Commands:
    """One command buffer, recorded once. It ends with a barrier, so whatever is submitted next sees its results."""

    def __init__(self, device: Device) -> None:
        self._device = device
        info = vk.struct("VkCommandPoolCreateInfo", queueFamilyIndex=device.physical.queue_family)
        self._pool = vk.create("vkCreateCommandPool", "VkCommandPool", device.handle, info)
        handles = ffi.new("VkCommandBuffer[1]")
        self.submit_info = vk.struct("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=handles)
        try:
            info = vk.struct("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
            vk.call("vkAllocateCommandBuffers", device.handle, info, handles)
            self.handle = handles[0]
            vk.call("vkBeginCommandBuffer", self.handle, vk.struct("VkCommandBufferBeginInfo"))
        except BaseException:
            self.close()
            raise

    def dispatch(self, pipeline: Any, push: bytes, groups: int) -> None:
        lib.vkCmdBindPipeline(self.handle, lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline)
        layout, stage = self._device.pipelines.layout, lib.VK_SHADER_STAGE_COMPUTE_BIT
        lib.vkCmdPushConstants(self.handle, layout, stage, 0, len(push), push)
        lib.vkCmdDispatch(self.handle, groups, 1, 1)

    def barrier(self) -> None:
        lib.vkCmdPipelineBarrier(self.handle, _COMPUTE, _COMPUTE, 0, 1, _BETWEEN_DISPATCHES, 0, vk.NULL, 0, vk.NULL)

    def end(self) -> None:
        before, after = _COMPUTE | _TRANSFER, _COMPUTE | _TRANSFER | lib.VK_PIPELINE_STAGE_HOST_BIT
        lib.vkCmdPipelineBarrier(self.handle, before, after, 0, 1, _AT_THE_END, 0, vk.NULL, 0, vk.NULL)
        vk.call("vkEndCommandBuffer", self.handle)

    def close(self) -> None:
        """The device must be done with it."""
        lib.vkDestroyCommandPool(self._device.handle, self._pool, vk.NULL)
        self._pool = vk.NULL


class Fence:
    """Submits commands, one batch at a time, and waits for them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._handles = ffi.new(
            "VkFence[]", [vk.create("vkCreateFence", "VkFence", device.handle, vk.struct("VkFenceCreateInfo"))]
        )
        self._is_busy = False

    def submit(self, commands: Commands) -> None:
        self.wait()
        vk.call("vkResetFences", self._device.handle, 1, self._handles)
        self._is_busy = True
        try:
            self._device.submit(commands.submit_info, self._handles[0])
        except vk.VulkanError:
            self._is_busy = False
            raise

    def wait(self) -> None:
        """If Ctrl-C interrupts it, the next wait carries on."""
        if self._is_busy:
            self._device.wait(self._handles)
            self._is_busy = False

    def close(self) -> None:
        lib.vkDestroyFence(self._device.handle, self._handles[0], vk.NULL)
        self._handles[0] = vk.NULL
