"""Pipelines are shared by all models, so they must neither be mixed up nor pile up."""

import math
import sys
import weakref

import pytest
import torch

import vkcore
from vkcore.runtime import progress
from vkcore.runtime.vulkan import device, pipelines
from vkcore.testing import assert_matches_eager, assert_same, isolated_registry, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")


def test_constants_that_differ_only_in_the_sign_of_zero():
    x = torch.arange(1.0, 4.0)
    assert_matches_eager(lambda x: x / 0.0, (x,))
    assert_matches_eager(lambda x: x / -0.0, (x,))
    assert_matches_eager(lambda x: (x / 0.0, x / -0.0), (x,))


def test_a_nan_constant_needs_one_pipeline_for_all_shapes():
    sizes, recent = ({0: torch.export.Dim("n")},), device.open_device(None).pipelines._recent
    with vkcore.load(
        vkcore.compile(module_of(lambda x: x + math.nan), (torch.ones(3),), dynamic_shapes=sizes)
    ) as model:
        model(torch.ones(3))
        known = set(recent)
        assert model(torch.ones(5)).isnan().all() and set(recent) == known


def test_a_pipeline_lasts_only_while_it_is_recent_or_recorded(program, eager, monkeypatch):
    monkeypatch.setattr(pipelines, "_KEPT", 1)
    monkeypatch.setattr(pipelines, "_MAX_CACHE_BYTES", 0)
    opened = device.open_device(None)
    monkeypatch.setattr(opened, "pipelines", own := pipelines.Pipelines(opened.handle, opened.physical))
    alive, create = weakref.WeakSet(), own._create
    own._create = lambda variant: alive.add(made := create(variant)) or made
    with vkcore.load(program, check=False) as model:
        assert_same(model(*(args := eager.inputs())), eager(*args))
        assert_matches_eager(lambda x: x.sin(), (torch.ones(3),))
        assert len(alive) > len(own._recent) == 1
        assert_same(model(*args), eager(*args))
    assert len(alive) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (1 / x.shape[0]),
        lambda x: x.clamp(-0.1 * x.shape[0], 0.1 * x.shape[0]) + torch.full_like(x, x.shape[0] / 3),
        lambda x: torch.addmm(x[0], x[:2, :4], x[:4], beta=1 / x.shape[0], alpha=x.shape[0] / 7),
    ],
)
def test_a_new_value_needs_no_new_pipeline(function, monkeypatch):
    sizes = ({0: torch.export.Dim.AUTO},)
    with vkcore.load(vkcore.compile(module_of(function), (torch.ones(9, 4),), dynamic_shapes=sizes)) as model:
        model(torch.ones(9, 4))
        monkeypatch.setattr(device.open_device(None).pipelines, "_create", None)
        for count in range(11, 20):
            assert_same(model(x := torch.randn(count, 4)), function(x))


def test_layers_that_differ_only_in_a_number_share_their_pipelines(monkeypatch):
    def scaled(x, weight, index):
        return [(torch.nn.functional.linear(x, weight + i) * (i + 0.5))[index] for i in range(2, 12)]

    opened, args = device.open_device(None), (torch.randn(6, 8), torch.randn(5, 8), torch.tensor([1]))
    monkeypatch.setattr(opened, "pipelines", own := pipelines.Pipelines(opened.handle, opened.physical))
    with isolated_registry("vk-aten", "vk-fusion"):
        program = assert_matches_eager(scaled, args)
    assert sum(bool(node.epilogue) for node in program.graph.nodes) == 10 > len(own._recent)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_slow_creation_shows_on_a_terminal(is_terminal, monkeypatch, capsys):
    opened = device.open_device(None)
    monkeypatch.setattr(opened, "pipelines", pipelines.Pipelines(opened.handle, opened.physical))
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert_matches_eager(lambda x: x.sin(), (torch.ones(3),))
    assert ("compiling shaders for this device, 2 of 2" in capsys.readouterr().err) == is_terminal
