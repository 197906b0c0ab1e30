"""Times GPU work with timestamp queries."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar

import numpy as np

from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.commands import Commands, Fence
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.vk import ffi, lib

Work = TypeVar("Work")


def time_each(
    device: Device, fence: Fence, works: Sequence[Work], record: Callable[[Commands, Work], None]
) -> list[float]:
    """The microseconds that each of `works` takes when it runs alone. `record` adds one to the commands."""
    ticks = np.zeros(len(works) + 1, np.uint64)
    info = vk.struct("VkQueryPoolCreateInfo", queryType=lib.VK_QUERY_TYPE_TIMESTAMP, queryCount=len(ticks))
    pool = vk.create("vkCreateQueryPool", "VkQueryPool", device.handle, info)
    try:
        with closing(Commands(device)) as commands:
            lib.vkCmdResetQueryPool(commands.handle, pool, 0, len(ticks))
            for number in range(len(ticks)):
                if number:
                    record(commands, works[number - 1])
                commands.barrier()
                lib.vkCmdWriteTimestamp(commands.handle, lib.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, number)
            commands.end()
            fence.submit(commands)
            fence.wait()
        flags, target = lib.VK_QUERY_RESULT_64_BIT | lib.VK_QUERY_RESULT_WAIT_BIT, ffi.from_buffer(ticks)
        vk.call("vkGetQueryPoolResults", device.handle, pool, 0, len(ticks), ticks.nbytes, target, 8, flags)
    finally:
        lib.vkDestroyQueryPool(device.handle, pool, vk.NULL)
    elapsed = np.diff(ticks) & np.uint64(2**device.physical.timestamp_bits - 1)
    return (elapsed * (device.physical.timestamp_ns / 1000)).tolist()
