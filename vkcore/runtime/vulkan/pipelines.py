"""Compute pipelines, shared by all models on a device and cached on disk."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any, NamedTuple

import xxhash

from vkcore.files import atomic_write, cache_folder
from vkcore.kernel.shader import MAX_PUSH_BYTES, uses_subgroups
from vkcore.runtime.progress import Progress, shown
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.runtime.vulkan.pruning import prune
from vkcore.runtime.vulkan.vk import ffi, lib

_MAX_CACHE_BYTES = 64 << 20  # past this the cache starts afresh, so that reading it stays quick
_KEPT = 128  # the latest pipelines stay even if no recording holds them; each can take a megabyte
_ENTRY_POINT = ffi.new("char[]", b"main")


class Variant(NamedTuple):
    """A shader's SPIR-V, with the id and value of each specialization constant. The first is the workgroup's size."""

    code: bytes
    constants: tuple[tuple[int, bytes], ...]


class Pipeline:
    """The driver's pipeline is destroyed when nothing holds this object any more."""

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
        self._recent: OrderedDict[Variant, Pipeline] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[Variant, Pipeline] = weakref.WeakValueDictionary()
        self._path = cache_folder("pipelines") / f"{physical.cache_id}.bin"
        push = vk.struct("VkPushConstantRange", stageFlags=lib.VK_SHADER_STAGE_COMPUTE_BIT, size=MAX_PUSH_BYTES)
        info = vk.struct("VkPipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=push)
        self.layout = vk.create("vkCreatePipelineLayout", "VkPipelineLayout", device, info)
        self._open_cache(self._read_cache())

    def prepare(self, variants: Iterable[Variant], progress: Progress | None = None) -> dict[Variant, Pipeline]:
        """The pipeline of each variant. Those that are missing are created several at a time."""
        with self._lock:
            recent, wanted = self._recent, dict.fromkeys(variants)
            found = {variant: pipeline for variant in wanted if (pipeline := self._alive.get(variant))}
            if missing := [variant for variant in wanted if variant not in found]:
                with shown(progress) as advance:
                    for done, (variant, pipeline) in enumerate(self._create_all(missing), start=1):
                        found[variant] = self._alive[variant] = recent[variant] = pipeline
                        advance(done, len(missing))
                self._write_cache()
            for variant, pipeline in found.items():
                recent[variant] = pipeline
                recent.move_to_end(variant)
            while len(recent) > _KEPT:
                recent.popitem(last=False)
            return found

    def _create_all(self, variants: list[Variant]) -> Iterator[tuple[Variant, Pipeline]]:
        # Large shaders take longest, so they start first and no core is left waiting for one at the end.
        variants = sorted(variants, key=lambda variant: -len(variant.code))
        # Pruning is Python, so it is done here: in the workers it would hold up all the others.
        pruned = (variant._replace(code=prune(*variant)) for variant in variants)
        try:
            threads = (os.cpu_count() or 1) if self._physical.creates_pipelines_in_parallel else 1
            pool = futures.ThreadPoolExecutor(min(len(variants), threads))
            pipelines = pool.map(self._create, pruned)
        except RuntimeError:  # once the main thread has ended, Python neither imports a pool nor gives one work
            yield from ((variant, self._create(variant._replace(code=prune(*variant)))) for variant in variants)
            return
        try:
            yield from zip(variants, pipelines, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)

    def _create(self, variant: Variant) -> Pipeline:
        code = variant.code
        info = vk.struct("VkShaderModuleCreateInfo", codeSize=len(code), pCode=ffi.from_buffer("uint32_t[]", code))
        module = vk.create("vkCreateShaderModule", "VkShaderModule", self._device, info)
        try:
            return Pipeline(self._device, self._specialize(module, variant))
        finally:
            lib.vkDestroyShaderModule(self._device, module, vk.NULL)

    def _specialize(self, module: Any, variant: Variant) -> Any:
        entries, data = [], b""
        for number, packed in variant.constants:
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
        features, workgroup = self._physical.features, int.from_bytes(variant.constants[0][1], "little")
        subgroup = features.subgroup_size
        is_free = features.tuning.compiler_chooses_subgroup and not uses_subgroups(variant.code)
        if not is_free and workgroup <= self._physical.max_fixed_workgroup and workgroup % subgroup == 0:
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
