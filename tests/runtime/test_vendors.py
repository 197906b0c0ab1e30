"""Choices that depend on what a driver reports: memory types, features that it only emulates, and the loader."""

import dataclasses
from contextlib import closing

import pytest

import vkcore
from vkcore.kernel.shader import LIBRARY, Shader, uses_subgroups
from vkcore.runtime.vulkan import binding, device, vk
from vkcore.runtime.vulkan.heaps import CACHED, COHERENT, LOCAL, VISIBLE, Home, ranked_types, tensor_heaps
from vkcore.runtime.vulkan.memory import Buffer
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.runtime.vulkan.vendors import AMD, INTEL, Driver
from vkcore.testing import assert_same

MAPPED = VISIBLE | COHERENT
CARD = [(LOCAL, 0), (MAPPED, 1), (MAPPED | CACHED, 1), (LOCAL | MAPPED, 2)]
# A small heap is set aside for the GPU, and the only cached memory is not coherent.
APU = [(LOCAL, 0), (LOCAL | MAPPED, 0), (MAPPED, 1), (VISIBLE | CACHED, 1)]


def test_a_card_keeps_tensors_in_its_own_memory():
    assert ranked_types(CARD, Home.DEVICE, shares_memory=False) == [0, 3]
    assert tensor_heaps(CARD, (8 << 30, 32 << 30, 256 << 20), shares_memory=False) == (0,)
    assert ranked_types(CARD, Home.DOWNLOAD, shares_memory=False)[0] == 2


def test_a_gpu_that_shares_memory_uses_both_heaps_and_reads_results_from_cached_memory():
    assert tensor_heaps(APU, (512 << 20, 16 << 30), shares_memory=True) == (0, 1)
    assert ranked_types(APU, Home.DOWNLOAD, shares_memory=True)[0] == 3
    assert 3 not in ranked_types(APU, Home.HOST, shares_memory=True)


def test_memory_that_needs_a_feature_is_never_chosen():
    protected = LOCAL | vk.lib.VK_MEMORY_PROPERTY_PROTECTED_BIT
    assert ranked_types([(protected, 0), (LOCAL, 0)], Home.DEVICE, shares_memory=False) == [1]


def test_a_device_with_no_local_heap_has_memory():
    odd = PhysicalDevice(0, "odd", "virtual", "1.3.0", (), memory_types=((MAPPED, 0),), heap_sizes=(1 << 30,))
    assert odd.memory_bytes == 1 << 30


@pytest.fixture
def opened():
    return device.open_device(None)


def test_memory_that_other_programs_hold_is_not_counted_on(opened, monkeypatch):
    monkeypatch.setattr(PhysicalDevice, "budgets", lambda self: [3 << 20] * len(self.heap_sizes))
    with closing(Buffer(opened, 2 << 20)), pytest.raises(vkcore.VkcoreError, match=r"needs 4 MiB.*has 3 MiB left"):
        Buffer(opened, 4 << 20)


def test_results_are_right_in_memory_that_is_not_coherent(opened, program, eager, monkeypatch):
    """The real driver's memory is mapped and invalidated as such memory has to be."""
    real = opened.physical.memory_types
    cached = ranked_types(real, Home.DOWNLOAD, opened.physical.shares_memory)[0]
    take, call, calls = Buffer._take_memory, vk.call, []
    monkeypatch.setattr(Buffer, "_take_memory", lambda *args: take(*args) & ~COHERENT)
    monkeypatch.setattr(vk, "call", lambda name, *args: (calls.append(name), call(name, *args))[1])
    with vkcore.load(program, check=False) as model:
        assert_same(model(*(args := eager.inputs())), eager(*args))
    assert real[cached][0] & CACHED and "vkInvalidateMappedMemoryRanges" in calls


def driver(name, vendor=AMD, **fields):
    plain = Driver(getattr(vk.lib, f"VK_DRIVER_ID_{name}"), 0, vendor, False, False, False)
    return dataclasses.replace(plain, **fields)


def test_features_that_a_driver_only_emulates_are_not_used():
    assert not driver("MESA_RADV").wants_integer_dot and driver("MESA_RADV", has_fast_dot=True).wants_integer_dot
    for name in ("AMD_PROPRIETARY", "AMD_OPEN_SOURCE"):
        assert not driver(name, has_fast_dot=True).has_matrix_units(32)
        assert driver(name, has_fast_dot=True, has_fast_mixed_dot=True).has_matrix_units(32)
    iris, arc = (driver("INTEL_OPEN_SOURCE_MESA", INTEL, device_id=number) for number in (0x9A49, 0x56A0))
    assert not iris.has_matrix_units(8) and arc.has_matrix_units(8) and iris.has_matrix_units(16)


def test_intel_gets_small_subgroups_only_in_kernels_that_depend_on_their_size():
    tuned = driver("INTEL_OPEN_SOURCE_MESA", INTEL).tuning
    assert tuned.subgroup == 8 and tuned.compiler_chooses_subgroup
    assert uses_subgroups(Shader(LIBRARY, "rms_norm").code) and uses_subgroups(Shader(LIBRARY, "probe_layout").code)
    assert not uses_subgroups(Shader(LIBRARY, "copy").code)


def test_moltenvk():
    old, new = (driver("MOLTENVK", version=version) for version in (10211, 10300))
    assert "1.3.0" in old.needed_upgrade and not new.needed_upgrade
    assert not new.creates_pipelines_in_parallel and driver("MESA_RADV").creates_pipelines_in_parallel


def test_each_system_gets_its_own_loader_and_advice():
    assert "/opt/homebrew/lib/libvulkan.1.dylib" in binding.loader_names("darwin")
    assert "brew install" in binding.driver_advice("darwin")
    assert "apt-get" not in binding.driver_advice("darwin") + binding.driver_advice("win32")
