"""No driver, too little memory, tight limits, and errors from the driver."""

import dataclasses
import gc
import os

import pytest
import torch

import vkcore
from vkcore import VkcoreError
from vkcore.runtime.vulkan import device, physical, vk
from vkcore.testing import assert_matches_eager, assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
LOAD = """
try:
    vkcore.load(sys.argv[1])
except vkcore.VkcoreError as error:
    print(error)
"""


@pytest.fixture
def limit(monkeypatch):
    """Lowers what the real device says that it can do."""
    opened = device.open_device(None)
    return lambda **fields: monkeypatch.setattr(opened, "physical", dataclasses.replace(opened.physical, **fields))


class Failing:
    """The real driver, but for the `countdown`-th call that returns a VkResult, which fails with `result`."""

    def __init__(self, result, countdown=0, only=""):
        self.lib, self.result, self.countdown, self.only = vk.lib, result, countdown, only

    def __getattr__(self, name):
        item = getattr(self.lib, name)
        if not name.startswith(self.only or "vk") or vk.ffi.typeof(item).result != vk.ffi.typeof("VkResult"):
            return item
        self.countdown -= 1
        if self.countdown != -1:
            return item
        # Whoever is told that the device is lost frees its memory, so a real wait must be over by then.
        return lambda *args: (name == "vkWaitForFences" and item(*args[:-1], 10**11), self.result)[1]


def test_no_driver(python, saved, tmp_path):
    nowhere = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "none.json"))
    printed = python(LOAD, saved, env=os.environ | nowhere | {"VK_INSTANCE_LAYERS": ""})
    assert "No Vulkan" in printed and vk.DRIVER_ADVICE in printed


def test_no_loader(python, saved):
    hide = """
from vkcore.runtime.vulkan import binding
binding.loader_names = lambda: ["no-such-library"]
"""
    assert "No Vulkan loader was found" in python(hide + LOAD, saved)


def test_a_missing_feature(program, monkeypatch):
    lacking = [dataclasses.replace(item, missing=("shaderInt64",)) for item in physical.list_devices()]
    monkeypatch.setattr(physical, "list_devices", lambda: lacking)
    with pytest.raises(VkcoreError, match="lacks shaderInt64"):
        vkcore.load(program)


def test_too_little_memory_says_how_much_is_needed(limit):
    class Outer(torch.nn.Linear):
        def forward(self, x):
            return (super().forward(x[:1024])[0] + x[:, None] * x).sum()

    shapes = ({0: torch.export.Dim("n", min=1025)},)
    program = vkcore.compile(outer := Outer(1024, 2048), (torch.ones(2000),), dynamic_shapes=shapes, fallback=False)
    opened = device.open_device(None)

    def leave(size):
        limit(heap_sizes=tuple(used + size for used in opened.heap_use), kind="discrete")

    leave(4 << 20)
    with pytest.raises(VkcoreError, match=r"needs 8 MiB more of device memory.*has 4 MiB left"):
        vkcore.load(program)
    leave(100 << 20)
    with vkcore.load(program, check=False) as model, torch.no_grad():
        with pytest.raises(VkcoreError, match=r"needs [\d,]+ MiB more of device memory"):
            model(torch.ones(20000))
        with pytest.raises(VkcoreError, match="elements"):
            model(torch.ones(50000))
        assert_same(model(x := torch.rand(1100)), outer(x))


def test_work_is_split_to_fit_the_devices_limits(limit):
    layers = torch.nn.Sequential(*(torch.nn.Linear(200, 200) for _ in range(3)))

    class Wide(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, x, y):
            return self.layers(x[:3]), x.sin() * y.cos(), x + y

    limit(max_groups=3, max_allocation=256 << 10)
    assert_matches_eager(Wide(), (torch.randn(200, 200), torch.randn(200, 200)))
    with pytest.raises(VkcoreError, match="in one piece"):
        assert_matches_eager(lambda x: x + 1, (torch.randn(300, 300),))


def test_recordings_give_way_before_the_number_of_allocations_runs_out(limit):
    def crossed(x):
        return x + x.T  # its strides go in a table, which each recording allocates

    size, opened = torch.export.Dim("size"), device.open_device(None)
    program = vkcore.compile(module_of(crossed), (torch.eye(3),), dynamic_shapes=({0: size, 1: size},), fallback=False)
    gc.collect()
    with vkcore.load(program, check=False) as model:
        model(torch.eye(2))
        limit(max_allocation_count=opened.allocations + 1)
        for x in (torch.randn(count, count) for count in range(3, 12)):
            assert_same(model(x), crossed(x))
        with pytest.raises(VkcoreError, match="allocations, and all are in use"):
            vkcore.load(program)


def test_every_failing_driver_call_is_reported_and_leaks_nothing(program, eager, monkeypatch):
    args, opened = eager.inputs(), device.open_device(None)
    expected, held = eager(*args), list(opened.heap_use)
    vkcore.load(program, check=False)(*args)  # so that the pipelines exist
    failures = 0
    for countdown in range(1000):
        failing = Failing(vk.lib.VK_ERROR_OUT_OF_HOST_MEMORY, countdown)
        with monkeypatch.context() as patch:
            patch.setattr(vk, "lib", failing)
            try:
                with vkcore.load(program, check=False) as model:
                    assert_same(model(*args), expected)
            except VkcoreError as error:
                assert "out of memory" in str(error)
                failures += 1
        assert all(now <= before for now, before in zip(opened.heap_use, held, strict=True))
        if failing.countdown >= 0:
            break
    assert failures > 20


def test_a_failed_submit_leaves_the_model_usable(program, eager, monkeypatch):
    with vkcore.load(program, check=False) as model:
        assert_same(model(*(args := eager.inputs())), eager(*args))
        with monkeypatch.context() as patch, pytest.raises(VkcoreError, match="out of memory"):
            patch.setattr(vk, "lib", Failing(vk.lib.VK_ERROR_OUT_OF_DEVICE_MEMORY, only="vkQueueSubmit"))
            model(*args)
        assert_same(model(*args), eager(*args))


def test_a_lost_device(program, eager, monkeypatch):
    args = eager.inputs()
    with vkcore.load(program, check=False) as model, vkcore.load(program) as bystander:
        model(*args)
        with monkeypatch.context() as patch, pytest.raises(VkcoreError, match="device was lost"):
            patch.setattr(vk, "lib", Failing(vk.lib.VK_ERROR_DEVICE_LOST, only="vkWaitForFences"))
            model(*args)
        for victim in (model, bystander):
            with pytest.raises(VkcoreError, match="device was lost"):
                victim(*args)
    with vkcore.load(program) as model:
        assert_same(model(*args), eager(*args))


def test_a_damaged_pipeline_cache_is_rebuilt(python, saved, tmp_path):
    script, env = "print(vkcore.load(sys.argv[1])(IDS, SCALE).tolist())", os.environ | {"VKCORE_CACHE": str(tmp_path)}
    first = python(script, saved, env=env)
    (cache,) = (tmp_path / "pipelines").iterdir()
    cache.write_bytes(damaged := cache.read_bytes()[:-3])
    assert python(script, saved, env=env) == first
    assert cache.read_bytes() != damaged


def test_compiling_and_running_on_the_cpu_alone_need_no_driver(monkeypatch):
    monkeypatch.setattr(device, "open_device", None)
    program = vkcore.compile(module_of(lambda x: x + 1), (torch.ones(2),), plugins=[])
    assert vkcore.load(program)(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.skipif("validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""), reason="the layer is off")
def test_the_suite_hears_the_validation_layer(validation_messages):
    handle, info = device.open_device(None).handle, vk.struct("VkFenceCreateInfo", flags=1 << 20)
    status = vk.lib.vkCreateFence(handle, info, vk.NULL, fence := vk.ffi.new("VkFence*"))
    assert "VkFenceCreateInfo" in validation_messages(), status
    vk.lib.vkDestroyFence(handle, fence[0], vk.NULL)
