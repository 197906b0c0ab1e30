"""Tensors that stay on the GPU between calls, and writing to buffers."""

import dataclasses
import gc
import pickle
import random

import numpy as np
import pytest
import torch
from torch.export import Dim

import vkcore
from vkcore import DeviceTensor, VkcoreError
from vkcore.runtime.memory.heap import upload
from vkcore.runtime.planning import borders
from vkcore.runtime.vulkan import device, memory, pool
from vkcore.testing import assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")


def loaded(function, *args, check=None, **options):
    return vkcore.load(vkcore.compile(module_of(function), args, **{"fallback": False} | options), check=check)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 7), (1100, 1001)])
def test_a_tensor_comes_back_as_it_went(model, dtype, shape):
    x = (torch.randn(shape) * 9).to(dtype).t()
    tensor = model.to_device(x)
    assert (tensor.shape, tensor.dtype.name) == (x.shape, str(dtype).removeprefix("torch."))
    assert torch.equal(tensor.torch(), x) and tensor.numpy().shape == x.shape


@pytest.mark.parametrize("check", [False, True])
def test_results_go_from_model_to_model_with_no_new_recording(check):
    shapes = ({0: Dim("rows")},)
    with (
        loaded(
            lambda x: {"y": (x * 2).T, "rows": x.shape[0]}, torch.ones(3, 5), dynamic_shapes=shapes, check=check
        ) as a,
        loaded(lambda y, z: (y + z).sum(0), torch.ones(5, 7), torch.ones(7), check=check) as b,
    ):
        xs = [torch.randn(7, 5) for _ in range(4)]
        results = [a.on_device(a.to_device(x)) for x in xs]
        for x, result in zip(xs, results, strict=True):
            assert isinstance(result["y"], DeviceTensor) and result["rows"] == 7
            assert_same(b(result["y"], x[:, 0]), (x.T * 2 + x[:, 0]).sum(0))
        assert a.stats["recordings"] == b.stats["recordings"] == 1
        assert_same(b.submit(b.to_device(x.T), b.to_device(x[:, 0])).result(), (x.T + x[:, 0]).sum(0))
        assert a.on_device(torch.ones(0, 5))["y"].shape == (5, 0)
    assert_same(results[0]["y"].torch(), xs[0].T * 2)  # it outlives its model


def test_a_kernel_that_works_in_place_leaves_the_callers_tensor_alone():
    x, index = torch.zeros(4), torch.tensor([2])
    with loaded(lambda x, index: (x.index_fill(0, index, 5), x), x, index) as model:
        tensor = model.to_device(x)
        assert [item.numpy().tolist() for item in model.on_device(tensor, index)] == [[0, 0, 5, 0], [0] * 4]
        assert not tensor.numpy().any()


def test_a_mutated_input_is_written_unless_the_call_fails():
    x = torch.zeros(4)
    with loaded(lambda x, index, y: x.index_add_(0, index, y[:1]).sum(), x, torch.tensor([2]), x + 1) as model:
        tensor = model.to_device(x)
        assert [float(model(tensor, torch.tensor([2]), x + 3)) for _ in range(2)] == [3, 6]
        with pytest.raises(VkcoreError, match="out of range"):
            model(tensor, torch.tensor([4]), x + 3)
        with pytest.raises(VkcoreError, match="shares memory"):
            model(tensor, torch.tensor([2]), tensor)
        assert tensor.numpy().tolist() == [0, 0, 6, 0]


@pytest.mark.parametrize("plugins", [None, []])
def test_cpu_ops_take_and_give_them_too(plugins):
    def mixed(x):
        y = x + 1
        return y, (y.double() * x.double()).float().sin(), x.double()

    with loaded(mixed, x := torch.randn(5), fallback=True, plugins=plugins) as model:
        assert_same(tuple(item.torch() for item in model.on_device(model.to_device(x))), mixed(x))


def test_one_of_another_shape_dtype_or_device_is_refused(model, eager):
    ids, scale = eager.inputs()
    for wrong, message in [(scale.T, "compiled for"), (scale[:2], "must be 3"), (scale.half(), "dtype float16")]:
        with pytest.raises(VkcoreError, match=message):
            model(ids, model.to_device(wrong))
    with pytest.raises(VkcoreError, match="not a list"):
        model.to_device([1.0])
    with pytest.raises(VkcoreError, match="pickled"):
        pickle.dumps(model.to_device(scale))
    second = device.Device(dataclasses.replace(device.open_device(None).physical, index=7))
    with pytest.raises(VkcoreError, match="scale is on device 7"):
        model(ids, upload(second, scale.numpy()))
    assert_same(model(model.to_device(ids), scale), eager(ids, scale))


def test_the_checking_mode_sees_a_write_past_one(monkeypatch):
    copy = borders.Borders._copy_by_pointer

    def too_far(self, *args, **kwargs):
        copy(self, *args, **kwargs)
        self._kernels._dispatches[-1].params["size"] += 4

    monkeypatch.setattr(borders.Borders, "_copy_by_pointer", too_far)
    with (
        loaded(lambda x: (x + 1)[:4], x := torch.ones(5), check=True) as model,
        pytest.raises(VkcoreError, match="Overrun"),
    ):
        model.on_device(x)


def test_their_memory_is_reused_and_given_back():
    opened, x = device.open_device(None), torch.ones(1 << 18)
    with loaded(lambda x: x + 1, x, check=False) as model:
        model.to_device(x).numpy()
    gc.collect()
    before = sum(opened.heap_use)
    with loaded(lambda x: x + 1, x, check=False) as model:
        tensor = model.to_device(x)
        for _ in range(100):
            tensor = model.on_device(tensor)
        assert tensor.numpy()[-1] == 101 and sum(opened.heap_use) < before + (16 << 20)
        del tensor
    assert sum(opened.heap_use) <= before


def test_a_pool_never_hands_out_a_range_twice():
    own, draw, held = pool.Pool(device.open_device(None), 1 << 14, memory.Home.DEVICE), random.Random(0), []
    for _ in range(500):
        if held and draw.random() < 0.45:
            own.give_back(held.pop(draw.randrange(len(held))))
        else:
            taken = own.take(size := draw.randint(1, 20_000))
            assert size <= taken.end - taken.start and taken.end <= taken.buffer.size
            assert not any(x.buffer is taken.buffer and x.start < taken.end and taken.start < x.end for x in held)
            held.append(taken)
    for taken in held:
        own.give_back(taken)
    assert len(own._gaps) == 1
    own.close()


@pytest.mark.parametrize("kind", ["torch", "numpy", "device"])
@pytest.mark.parametrize("plugins", [None, []])
def test_write_buffer(eager, kind, plugins):
    args, total = eager.inputs(), torch.randn(16)[::2]
    with vkcore.load(vkcore.compile(eager, args, plugins=plugins)) as model:
        model.write_buffer("total", {"torch": total, "numpy": total.numpy(), "device": model.to_device(total)}[kind])
        eager.total.copy_(total)
        total.zero_()
        assert_same(model(*args), eager(*args))
        for name, value, message in [
            ("sum", total, "There are: total"),
            ("total", total[:7], r"float32\[8\], and cannot be set to float32\[7\]"),
            ("total", np.ones(8), "cannot be set to float64"),
        ]:
            with pytest.raises(VkcoreError, match=message):
                model.write_buffer(name, value)
        assert_same(torch.from_numpy(model.read_buffer("total")), eager.total)


class Tables(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(15, dtype=torch.int16).view(5, 3))  # rows of 6 bytes
        self.register_buffer("vector", torch.zeros(4))
        self.register_buffer("number", torch.zeros(()))

    def forward(self, x):
        for buffer in self.buffers():
            buffer.add_(1)
        return self.table + x


@pytest.mark.parametrize("plugins", [None, []])
def test_write_one_row_of_a_buffer(plugins):
    eager, x = Tables(), torch.zeros(5, 3, dtype=torch.int16)
    with vkcore.load(vkcore.compile(eager, (x,), plugins=plugins, fallback=plugins is not None)) as model:
        for row, convert in [(1, torch.clone), (np.int64(4), torch.Tensor.numpy), (3, model.to_device)]:
            eager.table[row] = values = torch.randint(-99, 0, (6,), dtype=torch.int16)[::2]
            model.write_buffer("table", convert(values), row=row)
            assert torch.equal(model(x), eager(x))
        pending = model.submit(x)
        model.write_buffer("vector", np.array(-1, np.float32), row=2)
        assert torch.equal(pending.result(), eager(x))
        assert model.read_buffer("vector").tolist() == [4, 4, -1, 4]

        for name, row in [("table", 5), ("table", -1), ("table", 1.0), ("table", True), ("number", 0)]:
            with pytest.raises(VkcoreError, match=f"no row {row}"):
                model.write_buffer(name, x[0], row=row)
        with pytest.raises(VkcoreError, match=r"table\[0\] is int16\[3\], and cannot be set to int16\[5, 3\]"):
            model.write_buffer("table", x, row=0)
        assert torch.equal(model(x), eager(x))
        model.reset()
        assert torch.equal(model(x), Tables()(x))


def test_a_buffer_of_halves_takes_float32_that_fits():
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", torch.zeros(4, 4))

        def forward(self, x):
            y = x @ self.matrix
            self.matrix.copy_(x + 1)
            return y

    with vkcore.load(vkcore.compile(Running(), (torch.eye(4),), precision="fp16", fallback=False)) as model:
        model.write_buffer("matrix", matrix := torch.randn(4, 4))
        with pytest.raises(VkcoreError, match="65,504"):
            model.write_buffer("matrix", matrix * 1e6)
        assert_same(model(torch.eye(4)), matrix.half().float())
