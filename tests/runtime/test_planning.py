"""New shapes are cheap, and what a model keeps for them is bounded."""

import gc
import types

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore.plugin import OpImpl, ResizeFn, hookimpl
from vkcore.runtime import host_copy, plan_cache
from vkcore.runtime.loader import Options
from vkcore.runtime.vulkan.device import open_device
from vkcore.testing import assert_matches_eager, assert_same, isolated_registry, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
ROWS = ({0: Dim("rows", min=1)},)


def test_repeated_layers_are_built_once_and_keep_their_own_weights():
    built = []

    def build(call, x):
        built.append(x.shape)
        return call.copy(x, call.output())

    hooks = types.SimpleNamespace(
        vk_op_impl=hookimpl(lambda: [OpImpl("aten.abs.default", build, priority=1)]),
        vk_resize_fn=hookimpl(lambda: [ResizeFn("aten.abs.default", lambda x: x.shape)]),
    )
    absolute = module_of(lambda x: x.sigmoid().abs())
    layers = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), absolute)))
    with isolated_registry("vk-aten", "vk-prepack", extra={"counting": hooks}):
        assert_matches_eager(layers, (torch.randn(3, 8),), more_args=[(torch.randn(5, 8),)], dynamic_shapes=ROWS)
    assert built == [(3, 8), (5, 8)]


def test_like_ops_differ_in_what_they_may_overwrite_and_in_what_they_share():
    def function(x, index):
        a, b, c = x + 1, x + 2, x + 3
        filled = [item.index_fill(0, index, 9) for item in (a, b, c)]  # b is needed later, and the others are not
        return filled, b * a.shape[0], (x * x, x * (x + 4)), (x * 0.0, x * -0.0, x * 1)

    assert_matches_eager(function, (torch.randn(4), torch.tensor([1])))


@pytest.mark.parametrize(("limit", "size"), [("MAX_PLANS", 8), ("MAX_STEPS", 8 * 3)])
def test_one_shape_too_many_costs_little_and_the_plans_are_bounded(limit, size, monkeypatch):
    monkeypatch.setattr(plan_cache, limit, size)
    program = vkcore.compile(module_of(lambda x: x + 1), (torch.ones(3),), dynamic_shapes=ROWS, fallback=False)
    with vkcore.load(program, check=False) as model:
        for count in [*range(1, 10)] * 10:
            assert_same(model(x := torch.randn(count)), x + 1)
        assert 9 < model.stats["recordings"] < 45
        assert len(model._session.executor._plans.entries) == 8


def test_prepared_shapes_need_no_recording_or_pipeline_and_are_never_dropped(program, eager, monkeypatch):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 1)
    calls, seen = [eager.inputs(count) for count in (2, 64, 9)], []
    with vkcore.load(program, check=False) as model:
        model.prepare([*calls[:2], dict(zip(("ids", "scale"), calls[2], strict=True))], lambda *done: seen.append(done))
        assert_same(torch.from_numpy(model.read_buffer("total")), eager.total)
        assert all(done <= total for done, total in seen)
        for count in (3, 4):
            assert_same(model(*(args := eager.inputs(count))), eager(*args))
        recordings = model.stats["recordings"]
        monkeypatch.setattr(open_device(None).pipelines, "prepare", None)
        for pending, args in [(model.submit(*args), args) for args in calls]:
            assert_same(pending.result(), eager(*args))
        assert model.stats["recordings"] == recordings
        with pytest.raises(vkcore.VkcoreError, match="list of calls"):
            model.prepare(calls[0])


def test_shared_weights_last_until_their_last_model_closes():
    layer, x, used = nn.Linear(1024, 1024).requires_grad_(False), torch.randn(2, 1024), open_device(None).heap_use
    gc.collect()
    before = sum(used)
    first, second = (vkcore.Model(vkcore.compile(layer, (x,)), Options(shares_weights=True)) for _ in range(2))
    assert sum(used) - before < 2 * layer.weight.nbytes
    first.close()
    assert_same(second(x), layer(x))
    second.close()
    assert sum(used) <= before


def test_large_strided_inputs_and_outputs_are_copied_whole(monkeypatch):
    monkeypatch.setattr(host_copy, "_SHARE_TO_DEVICE", 64)
    monkeypatch.setattr(host_copy, "_SHARE_TO_HOST", 64)
    assert_matches_eager(lambda x, y: (x + 1, y * 2), (torch.randn(37, 3, 2).permute(2, 1, 0), torch.randn(3, 4, 5)))
