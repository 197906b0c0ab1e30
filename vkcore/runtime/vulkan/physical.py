"""Lists the machine's Vulkan devices, and chooses one."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from vkcore.errors import VkcoreError
from vkcore.kernel import tuning
from vkcore.kernel.features import Features
from vkcore.runtime.vulkan import heaps, vk
from vkcore.runtime.vulkan.vendors import Driver
from vkcore.runtime.vulkan.vk import ffi, lib

_KINDS = ("other", "integrated", "discrete", "virtual", "software")  # by VkPhysicalDeviceType
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")
_VULKAN_1_2, _VULKAN_1_3 = 1 << 22 | 2 << 12, 1 << 22 | 3 << 12

# Feature structure -> (the extension that brings it, the features that vkcore needs, those that it uses if present).
FEATURES = {
    "VkPhysicalDeviceVulkan11Features": ("", ["storageBuffer16BitAccess"], []),
    "VkPhysicalDeviceVulkan12Features": (
        "",
        ["bufferDeviceAddress", "storageBuffer8BitAccess"],
        [
            "shaderFloat16",
            "shaderInt8",
            "shaderSubgroupExtendedTypes",
            "vulkanMemoryModel",
            "vulkanMemoryModelDeviceScope",
        ],
    ),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": (
        "VK_EXT_subgroup_size_control",
        [],
        ["subgroupSizeControl", "computeFullSubgroups"],
    ),
    "VkPhysicalDeviceShaderIntegerDotProductFeatures": (
        "VK_KHR_shader_integer_dot_product",
        [],
        ["shaderIntegerDotProduct"],
    ),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": ("VK_KHR_cooperative_matrix", [], ["cooperativeMatrix"]),
}
_PROPERTIES = {
    "VkPhysicalDeviceVulkan11Properties": "",
    "VkPhysicalDeviceVulkan12Properties": "",
    "VkPhysicalDeviceSubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "VkPhysicalDeviceShaderCoreProperties2AMD": "VK_AMD_shader_core_properties2",
    "VkPhysicalDeviceShaderIntegerDotProductProperties": "VK_KHR_shader_integer_dot_product",
}
_BUDGET = "VK_EXT_memory_budget"
_HIDEABLE = ("matrix", "square", "dot", "layout", "queue", "budget")
_NO_FEATURES = Features(0, 0, 0, 0, 0, False)
_lock = threading.Lock()
_owner = 0  # the process that started Vulkan


@dataclass(frozen=True)
class PhysicalDevice:
    index: int
    name: str
    kind: str
    api_version: str
    missing: tuple[str, ...]  # what it lacks to run vkcore
    driver: str = ""
    features: Features = _NO_FEATURES
    handle: Any = None
    extensions: tuple[str, ...] = ()
    enabled: frozenset[str] = frozenset()
    max_fixed_workgroup: int = 0  # the most threads for which the subgroup size can be demanded
    queue_family: int = 0
    max_groups: int = 0
    max_allocation: int = 0
    max_allocation_count: int = 0
    timestamp_ns: float = 0.0
    timestamp_bits: int = 0
    cache_id: str = ""
    packing_rounds: bool = False  # True if packHalf2x16 is known to round to nearest, which Vulkan leaves open
    memory_types: tuple[tuple[int, int], ...] = ()  # (property flags, heap index)
    heap_sizes: tuple[int, ...] = ()
    creates_pipelines_in_parallel: bool = True

    @property
    def shares_memory(self) -> bool:
        """Whether it works on the host's memory. Its own heap is then only a part of that, set aside for it."""
        return self.kind in ("integrated", "software")

    @property
    def tensor_heaps(self) -> tuple[int, ...]:
        return heaps.tensor_heaps(self.memory_types, self.heap_sizes, self.shares_memory)

    @property
    def memory_bytes(self) -> int:
        return sum(self.heap_sizes[heap] for heap in self.tensor_heaps)

    def budgets(self) -> Sequence[int]:
        """What this process may still take of each heap, given what other programs hold now."""
        if _BUDGET not in self.extensions or "budget" in hidden_features():
            return self.heap_sizes
        told = vk.struct("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
        lib.vkGetPhysicalDeviceMemoryProperties2(
            self.handle, vk.chained(vk.struct("VkPhysicalDeviceMemoryProperties2"), told)
        )
        return [told.heapBudget[heap] - told.heapUsage[heap] for heap in range(len(self.heap_sizes))]

    def visible_features(self) -> Features:
        """Its features, less those that the user hides."""
        hidden = hidden_features()
        return replace(
            self.features,
            matrix_size=0 if hidden & {"matrix", "square"} else self.features.matrix_size,
            oblong_matrix=None if "matrix" in hidden else self.features.oblong_matrix,
            integer_dot=self.features.integer_dot and "dot" not in hidden,
        )


def hidden_features() -> set[str]:
    hidden = set(os.environ.get("VKCORE_HIDE_FEATURES", "").replace(",", " ").split())
    if unknown := hidden.difference(_HIDEABLE):
        raise VkcoreError(f"VKCORE_HIDE_FEATURES takes {', '.join(_HIDEABLE)}, not {', '.join(sorted(unknown))}.")
    return hidden


def refuse_after_fork() -> None:
    if _owner not in (0, os.getpid()):
        raise VkcoreError("Vulkan cannot be used after fork. Start workers with the 'spawn' method and load there.")


def list_devices() -> tuple[PhysicalDevice, ...]:
    global _owner
    refuse_after_fork()
    with _lock:
        _owner = os.getpid()
        return _enumerate()


def choose_device(wanted: int | str | None) -> PhysicalDevice:
    """By index or part of a name; else as `$VKCORE_DEVICE` says; else a real GPU before a software one."""
    wanted = (os.environ.get("VKCORE_DEVICE") or None) if wanted is None else wanted
    devices = list_devices()
    if not devices:
        raise VkcoreError(f"No Vulkan device was found. {vk.DRIVER_ADVICE}")
    if wanted is None:
        matching = list(devices)
    elif isinstance(wanted, str) and not (wanted.isdecimal() and len(wanted) < 3):
        matching = [device for device in devices if wanted.lower() in device.name.lower()]
    else:
        matching = [device for device in devices if str(device.index) == str(wanted)]
    if not matching:
        names = "; ".join(f"{device.index}: {device.name}" for device in devices)
        raise VkcoreError(f"No device matches {wanted!r}. Give an index or part of a name: {names}.")
    best = min(matching, key=lambda device: (bool(device.missing), _PREFERENCE.index(device.kind)))
    if best.missing:
        raise VkcoreError(f"{best.name} lacks {', '.join(best.missing)}. Update its driver, or choose another device.")
    return best


@cache
def _enumerate() -> tuple[PhysicalDevice, ...]:
    application = vk.struct("VkApplicationInfo", pEngineName=ffi.new("char[]", b"vkcore"), apiVersion=_VULKAN_1_3)
    info = vk.struct("VkInstanceCreateInfo", pApplicationInfo=application)
    offered = vk.listed("vkEnumerateInstanceExtensionProperties", "VkExtensionProperties", vk.NULL)
    portability = ffi.new("char[]", b"VK_KHR_portability_enumeration")  # without it, MoltenVK is not listed
    names = ffi.new("char*[]", [portability])
    if any(vk.text(item.extensionName) == vk.text(portability) for item in offered):
        info.flags = lib.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR
        info.enabledExtensionCount, info.ppEnabledExtensionNames = 1, names
    instance = vk.create("vkCreateInstance", "VkInstance", info)
    handles = vk.listed("vkEnumeratePhysicalDevices", "VkPhysicalDevice", instance)
    return tuple(_describe(instance, index, handle) for index, handle in enumerate(handles))


def _describe(instance: Any, index: int, handle: Any) -> PhysicalDevice:
    basic = ffi.new("VkPhysicalDeviceProperties*")
    lib.vkGetPhysicalDeviceProperties(handle, basic)
    version = ".".join(map(str, (basic.apiVersion >> 22 & 127, basic.apiVersion >> 12 & 1023, basic.apiVersion & 4095)))
    device = PhysicalDevice(index, vk.text(basic.deviceName), _KINDS[basic.deviceType], version, ("Vulkan 1.2",))
    if basic.apiVersion < _VULKAN_1_2:
        return device

    listing = vk.listed("vkEnumerateDeviceExtensionProperties", "VkExtensionProperties", handle, vk.NULL)
    offered = {"", *(vk.text(item.extensionName) for item in listing)}
    properties = {name: vk.struct(name) for name in _PROPERTIES}
    asked = [item for name, item in properties.items() if _PROPERTIES[name] in offered]
    lib.vkGetPhysicalDeviceProperties2(handle, vk.chained(vk.struct("VkPhysicalDeviceProperties2"), *asked))
    v11, v12, sizes, nvidia, amd, dot = properties.values()
    driver = Driver(
        v12.driverID,
        basic.driverVersion,
        basic.vendorID,
        is_software=device.kind == "software",
        has_fast_dot=bool(dot.integerDotProduct4x8BitPackedSignedAccelerated),
        has_fast_mixed_dot=bool(dot.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        device_id=basic.deviceID,
        smallest_subgroup=sizes.minSubgroupSize,
    )
    found = {name: vk.struct(name) for name, (extension, _, _) in FEATURES.items() if extension in offered}
    core = vk.chained(vk.struct("VkPhysicalDeviceFeatures2"), *found.values())
    lib.vkGetPhysicalDeviceFeatures2(handle, core)
    enabled = {
        flag for name, item in found.items() for flag in FEATURES[name][1] + FEATURES[name][2] if getattr(item, flag)
    }

    families = vk.listed("vkGetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    compute = [number for number, family in enumerate(families) if family.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
    if "queue" not in hidden_features():  # On a queue without graphics, long work does not hold up the desktop.
        compute.sort(key=lambda number: families[number].queueFlags & lib.VK_QUEUE_GRAPHICS_BIT)
    fixes_size = {"subgroupSizeControl", "computeFullSubgroups"} <= enabled and bool(
        sizes.requiredSubgroupSizeStages & lib.VK_SHADER_STAGE_COMPUTE_BIT
    )
    subgroup = (
        min(max(driver.tuning.subgroup, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        if fixes_size
        else v11.subgroupSize
    )
    subgroup_ops = lib.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | lib.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
    limits = basic.limits
    max_workgroup = min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0])
    max_fixed = subgroup * sizes.maxComputeWorkgroupSubgroups if fixes_size else 0
    if fixes_size and sizes.minSubgroupSize < sizes.maxSubgroupSize:
        max_workgroup = min(max_workgroup, max_fixed)
    max_workgroup = 1 << max_workgroup.bit_length() >> 1  # Kernels count on a power of two. Intel's Gen 9 offers 448.
    needs = {flag: flag in enabled for _, needed, _ in FEATURES.values() for flag in needed} | {
        "shaderInt64": core.features.shaderInt64,
        "shaderSignedZeroInfNanPreserveFloat32": v12.shaderSignedZeroInfNanPreserveFloat32,
        "a compute queue": compute,
        "subgroup arithmetic and shuffles": v11.subgroupSupportedOperations & subgroup_ops == subgroup_ops,
        "subgroups of 4 to 64": 4 <= subgroup <= 64,
        "256 threads a workgroup": max_workgroup >= 256,
        "32 KiB of shared memory": limits.maxComputeSharedMemorySize >= 32768,
        driver.needed_upgrade: not driver.needed_upgrade,
    }
    has_matrices = {
        "cooperativeMatrix",
        "shaderFloat16",
        "vulkanMemoryModel",
        "vulkanMemoryModelDeviceScope",
    } <= enabled
    matrices = _matrix_shapes(instance, handle) if has_matrices and driver.has_matrix_units(subgroup) else []
    memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
    lib.vkGetPhysicalDeviceMemoryProperties(handle, memory)
    types = [memory.memoryTypes[number] for number in range(memory.memoryTypeCount)]
    extensions = {FEATURES[name][0] for name in found} | ({"VK_KHR_portability_subset"} & offered)
    if device.kind != "software":  # Lavapipe counts every program's memory against its own small heap.
        extensions |= {_BUDGET} & offered
    return replace(
        device,
        missing=tuple(name for name, present in needs.items() if not present),
        driver=f"{vk.text(v12.driverName)} {vk.text(v12.driverInfo)}",
        features=Features(
            subgroup_size=subgroup,
            shared_bytes=limits.maxComputeSharedMemorySize,
            max_workgroup=max_workgroup,
            compute_units=nvidia.shaderSMCount
            or amd.activeComputeUnitCount
            or (tuning.DISCRETE_COMPUTE_UNITS if device.kind == "discrete" else tuning.OTHER_COMPUTE_UNITS),
            matrix_size=next((shape[0] for shape in matrices if len({*shape}) == 1), 0),
            oblong_matrix=next((shape for shape in matrices if len({*shape}) > 1), None),
            integer_dot="shaderIntegerDotProduct" in enabled and driver.wants_integer_dot,
            tuning=driver.tuning,
        ),
        handle=handle,
        extensions=tuple(sorted(extensions - {""})),
        enabled=frozenset(enabled),
        max_fixed_workgroup=max_fixed,
        queue_family=compute[0] if compute else 0,
        max_groups=limits.maxComputeWorkGroupCount[0],
        max_allocation=min(v11.maxMemoryAllocationSize, 2**32 - 4096) // 4096 * 4096,
        max_allocation_count=limits.maxMemoryAllocationCount,
        timestamp_ns=limits.timestampPeriod,
        timestamp_bits=families[compute[0]].timestampValidBits if compute else 0,
        cache_id=f"{basic.vendorID:x}-{basic.deviceID:x}-{bytes(list(basic.pipelineCacheUUID)).hex()}",
        packing_rounds=v12.driverID == lib.VK_DRIVER_ID_NVIDIA_PROPRIETARY,
        memory_types=tuple((item.propertyFlags, item.heapIndex) for item in types),
        heap_sizes=tuple(memory.memoryHeaps[number].size for number in range(memory.memoryHeapCount)),
        creates_pipelines_in_parallel=driver.creates_pipelines_in_parallel,
    )


def _matrix_shapes(instance: Any, handle: Any) -> list[tuple[int, int, int]]:
    """The rows, columns and depth of the float16 products with float32 sums that kernels can use, largest first."""
    name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    half, single = lib.VK_COMPONENT_TYPE_FLOAT16_KHR, lib.VK_COMPONENT_TYPE_FLOAT32_KHR
    shapes = [
        (item.MSize, item.NSize, item.KSize)
        for item in vk.listed(function, "VkCooperativeMatrixPropertiesKHR", handle)
        if (item.AType, item.BType, item.CType, item.ResultType) == (half, half, single, single)
        and item.scope == lib.VK_SCOPE_SUBGROUP_KHR
    ]
    return sorted((shape for shape in shapes if {*shape} <= {8, 16}), reverse=True)
