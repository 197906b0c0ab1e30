"""A logical device and its queue, shared by all models on it."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import math
import os
import threading
import time
from typing import Any

from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.physical import FEATURES, PhysicalDevice, choose_device
from vkcore.runtime.vulkan.pipelines import Pipelines
from vkcore.runtime.vulkan.vk import ffi, lib

_WAIT_SLICE_NS = 50_000_000  # Python handles Ctrl-C only between waits
_POLL_SECONDS = 0.01  # waking from a driver's sleep takes about 0.2 ms, which only a longer run can spare
_EXIT_SLICES = 5
_lock = threading.Lock()
_devices: dict[int, Device] = {}


def open_device(wanted: int | str | None) -> Device:
    physical = choose_device(wanted)
    with _lock:
        if physical.index not in _devices or _devices[physical.index].is_lost:
            _devices[physical.index] = Device(physical)
        return _devices[physical.index]


class Device:
    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        self.is_lost = False
        self._exiting_thread: int | None = None
        self.heap_use = [0] * len(physical.heap_sizes)  # bytes that this process holds
        self.allocations = 0
        self.lock = threading.RLock()  # for the queue and those counts
        core = vk.struct("VkPhysicalDeviceFeatures2")
        core.features.shaderInt64 = True
        wanted = [
            vk.struct(name, **{flag: True for flag in needed + optional if flag in physical.enabled})
            for name, (extension, needed, optional) in FEATURES.items()
            if not extension or extension in physical.extensions
        ]
        names = [ffi.new("char[]", name.encode()) for name in physical.extensions]
        queue = vk.struct(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=physical.queue_family,
            queueCount=1,
            pQueuePriorities=ffi.new("float[]", [1.0]),
        )
        info = vk.struct(
            "VkDeviceCreateInfo",
            pNext=vk.chained(core, *wanted),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=ffi.new("char*[]", names),
        )
        self.handle = vk.create("vkCreateDevice", "VkDevice", physical.handle, info)
        found = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(self.handle, physical.queue_family, 0, found)
        self._queue = found[0]
        self.pipelines = Pipelines(self.handle, physical)
        atexit.register(self._make_exit_safe, os.getpid())

    def free_bytes(self) -> list[int]:
        """What is left in each heap, by this process's own count and by the driver's, whichever is less."""
        counted = [size - used for size, used in zip(self.physical.heap_sizes, self.heap_use, strict=True)]
        return [max(min(pair), 0) for pair in zip(counted, self.physical.budgets(), strict=True)]

    def submit(self, info: Any, fence: Any, results: list[int]) -> None:
        """Submits work. The driver's answer is appended to `results`, even if Ctrl-C interrupts the call."""
        try:
            with self.lock:
                if self._exiting_thread not in (None, threading.get_ident()):
                    raise SystemExit  # ends a daemon thread quietly: a traceback printed this late can abort Python
                vk.call_noting(results, "vkQueueSubmit", self._queue, 1, info, fence)
        except vk.VulkanError as error:
            self._note(error)
            raise

    def wait(self, fences: Any, slices: float = math.inf) -> bool:
        """Whether the fence was signalled within that many slices of 50 ms."""
        # A software driver needs the core that polling would take.
        until = time.perf_counter() + _POLL_SECONDS * (self.physical.kind != "software")
        try:
            while time.perf_counter() < until:
                if vk.call("vkWaitForFences", self.handle, 1, fences, True, 0) == lib.VK_SUCCESS:
                    return True
            while vk.call("vkWaitForFences", self.handle, 1, fences, True, _WAIT_SLICE_NS) == lib.VK_TIMEOUT:
                slices -= 1
                if slices <= 0:
                    return False
        except vk.VulkanError as error:
            self._note(error)
            raise
        return True

    def _make_exit_safe(self, owner: int) -> None:
        """A software driver crashes if the C library's exit handlers run while it works."""
        if owner != os.getpid() or self.is_lost:
            return
        self._exiting_thread = threading.get_ident()
        with contextlib.suppress(vk.VulkanError):
            fence = vk.create("vkCreateFence", "VkFence", self.handle, vk.struct("VkFenceCreateInfo"))
            self.submit(vk.struct("VkSubmitInfo"), fence, [])
            if not self.wait(ffi.new("VkFence[]", [fence]), _EXIT_SLICES) and self.physical.kind == "software":
                _skip_exit_handlers()

    def _note(self, error: vk.VulkanError) -> None:
        self.is_lost |= error.result == lib.VK_ERROR_DEVICE_LOST


def _skip_exit_handlers() -> None:
    """Skips the C library's exit handlers after Python has shut down. Only glibc offers a way to do that."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
