"""Command buffers, and the fences that wait for them."""

from __future__ import annotations

import contextlib
import math

from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.pipelines import Pipeline
from vkcore.runtime.vulkan.vk import ffi, lib

_COMPUTE, _TRANSFER = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_BIND_POINT, _SHADER_STAGE = lib.VK_PIPELINE_BIND_POINT_COMPUTE, lib.VK_SHADER_STAGE_COMPUTE_BIT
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
        self._pipelines: set[Pipeline] = set()  # they must live for as long as the commands may run
        self.barriers = 0  # how many have been recorded so far
        self.fence: Fence | None = None  # the fence that submitted these commands last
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

    def dispatch(self, pipeline: Pipeline, push: bytes, groups: int) -> None:
        self._pipelines.add(pipeline)
        lib.vkCmdBindPipeline(self.handle, _BIND_POINT, pipeline.handle)
        lib.vkCmdPushConstants(self.handle, self._device.pipelines.layout, _SHADER_STAGE, 0, len(push), push)
        lib.vkCmdDispatch(self.handle, groups, 1, 1)

    def barrier(self) -> None:
        lib.vkCmdPipelineBarrier(self.handle, _COMPUTE, _COMPUTE, 0, 1, _BETWEEN_DISPATCHES, 0, vk.NULL, 0, vk.NULL)
        self.barriers += 1

    def end(self) -> None:
        before, after = _COMPUTE | _TRANSFER, _COMPUTE | _TRANSFER | lib.VK_PIPELINE_STAGE_HOST_BIT
        lib.vkCmdPipelineBarrier(self.handle, before, after, 0, 1, _AT_THE_END, 0, vk.NULL, 0, vk.NULL)
        vk.call("vkEndCommandBuffer", self.handle)

    def close(self) -> None:
        """Free the commands. If the device is still running them, this waits for it first."""
        if self.fence and self.fence.running is self:
            self.fence.drain()
        # A handle is forgotten before it is destroyed. Ctrl-C in between then leaks it, but never frees it twice.
        pool, self._pool = self._pool, vk.NULL
        lib.vkDestroyCommandPool(self._device.handle, pool, vk.NULL)
        self._pipelines.clear()


class Fence:
    """Submits commands, one batch at a time, and waits for them."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._handles = ffi.new(
            "VkFence[]", [vk.create("vkCreateFence", "VkFence", device.handle, vk.struct("VkFenceCreateInfo"))]
        )
        self.running: Commands | None = None
        self._submits: list[int] = []  # the result of the submit that is not yet waited for

    def submit(self, commands: Commands) -> None:
        self.wait()
        vk.call("vkResetFences", self._device.handle, 1, self._handles)
        self.running, commands.fence = commands, self
        self._device.submit(commands.submit_info, self._handles[0], self._submits)

    def wait(self, slices: float = math.inf) -> bool:
        """Whether the batch is done. If Ctrl-C interrupts it, the next wait carries on."""
        if self._submits:
            if self._submits[0] == lib.VK_SUCCESS and not self._device.wait(self._handles, slices):
                return False
            self._submits, self.running = [], None
        return True

    def drain(self, slices: float = math.inf) -> bool:
        """Wait as `wait` does, but count a lost device as done, so that cleaning up can go on."""
        with contextlib.suppress(vk.VulkanError):
            return self.wait(slices)
        return True

    def close(self) -> None:
        self.drain()
        handle, self._handles[0], self._submits = self._handles[0], vk.NULL, []
        lib.vkDestroyFence(self._device.handle, handle, vk.NULL)
