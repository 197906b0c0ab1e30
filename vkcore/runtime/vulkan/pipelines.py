"""Compute pipelines, shared by all models on a device and cached on disk."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import xxhash

from vkcore.files import atomic_write, cache_folder
from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.shader import MAX_PUSH_BYTES
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.runtime.vulkan.pruning import prune
from vkcore.runtime.vulkan.vk import ffi, lib

_MAX_CACHE_BYTES = 64 << 20  # past this the cache starts afresh, so that reading it stays quick
_KEPT = 1024  # pipelines, besides those that recordings hold
_ENTRY_POINT = ffi.new("char[]", b"main")


class Pipeline:
    """Destroyed when nothing holds it any more."""

    def __init__(self, device: Any, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, _destroy, device, handle, os.getpid()).atexit = False


def _destroy(device: Any, handle: Any, owner: int) -> None:
    if owner == os.getpid():
        lib.vkDestroyPipeline(device, handle, vk.NULL)


class Pipelines:
    def __init__(self, device: Any, physical: PhysicalDevice) -> None:
        self._device, self._physical = device, physical
        self._lock = threading.Lock()
        self._recent: OrderedDict[tuple[bytes, str], Pipeline] = OrderedDict()
        self._path = cache_folder("pipelines") / f"{physical.cache_id}.bin"
        push = vk.struct("VkPushConstantRange", stageFlags=lib.VK_SHADER_STAGE_COMPUTE_BIT, size=MAX_PUSH_BYTES)
        info = vk.struct("VkPipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=push)
        self.layout = vk.create("vkCreatePipelineLayout", "VkPipelineLayout", device, info)
        self._open_cache(self._read_cache())

    def prepare(self, dispatches: Iterable[Dispatch]) -> dict[Dispatch, Pipeline]:
        """Each dispatch's pipeline. Those that are missing are created several at a time."""
        # By repr, which tells -0.0 from 0.0 and finds NaN equal to itself.
        keys = {item: (item.shader.code, repr(item.constants)) for item in dispatches}
        with self._lock:
            recent = self._recent
            if missing := {key: item for item, key in keys.items() if key not in recent}:
                recent.update(zip(missing, self._create_all(list(missing.values())), strict=True))
                self._write_cache()
            found = {item: recent[key] for item, key in keys.items()}
            for key in keys.values():
                recent.move_to_end(key)
            while len(recent) > _KEPT:
                recent.popitem(last=False)
            return found

    def _create_all(self, dispatches: list[Dispatch]) -> list[Pipeline]:
        try:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(min(len(dispatches), os.cpu_count() or 1)) as pool:
                return list(pool.map(self._create, dispatches))
        except RuntimeError:  # once the main thread has ended, Python refuses both the pool and its import
            return list(map(self._create, dispatches))

    def _create(self, dispatch: Dispatch) -> Pipeline:
        code, constants = dispatch.shader.code, dispatch.constants
        # A software driver spends seconds on code that the constants rule out.
        code = prune(code, constants) if self._physical.kind == "software" else code
        info = vk.struct("VkShaderModuleCreateInfo", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code))
        module = vk.create("vkCreateShaderModule", "VkShaderModule", self._device, info)
        try:
            return Pipeline(self._device, self._specialize(module, constants))
        finally:
            lib.vkDestroyShaderModule(self._device, module, vk.NULL)

    def _specialize(self, module: Any, constants: tuple[tuple[int, str, Any], ...]) -> Any:
        entries, data = [], b""
        for number, kind, value in constants:
            packed = struct.pack(f"<{kind}", value)
            entries.append((number, len(data), len(packed)))
            data += packed
        specialization = vk.struct(
            "VkSpecializationInfo",
            mapEntryCount=len(entries),
            pMapEntries=ffi.new("VkSpecializationMapEntry[]", entries),
            dataSize=len(data),
            pData=ffi.from_buffer(data),
        )
        stage = vk.struct(
            "VkPipelineShaderStageCreateInfo",
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=_ENTRY_POINT,
            pSpecializationInfo=specialization,
        )
        subgroup, workgroup = self._physical.features.subgroup_size, constants[0][2]
        if workgroup <= self._physical.max_fixed_workgroup and workgroup % subgroup == 0:
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            vk.chained(
                stage, vk.struct("VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=subgroup)
            )
        info = vk.struct("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        return vk.create("vkCreateComputePipelines", "VkPipeline", self._device, self._cache, 1, info)

    def _open_cache(self, saved: bytes) -> None:
        info = vk.struct("VkPipelineCacheCreateInfo", initialDataSize=len(saved), pInitialData=ffi.from_buffer(saved))
        self._cache = vk.create("vkCreatePipelineCache", "VkPipelineCache", self._device, info)
        self._saved_size = len(saved)

    def _read_cache(self) -> bytes:
        """Drivers trust this data, so it is kept behind a checksum."""
        try:
            content = self._path.read_bytes()
        except OSError:
            return b""
        is_whole = content[:8] == xxhash.xxh3_64_digest(content[8:])
        return content[8:] if is_whole and len(content) < _MAX_CACHE_BYTES else b""

    def _write_cache(self) -> None:
        size = ffi.new("size_t*")
        vk.call("vkGetPipelineCacheData", self._device, self._cache, size, vk.NULL)
        if size[0] == self._saved_size:
            return
        if size[0] >= _MAX_CACHE_BYTES:
            full = self._cache
            self._open_cache(b"")
            lib.vkDestroyPipelineCache(self._device, full, vk.NULL)
            return
        data = bytearray(size[0])
        vk.call("vkGetPipelineCacheData", self._device, self._cache, size, ffi.from_buffer(data))
        self._saved_size = size[0]
        with contextlib.suppress(OSError):  # a read-only or full cache folder costs only time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(xxhash.xxh3_64_digest(data[: size[0]]) + data[: size[0]])
