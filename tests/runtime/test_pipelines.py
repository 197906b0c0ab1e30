"""Pipelines are shared by all models, so they must neither be mixed up nor pile up."""

import math
import weakref

import pytest
import torch

import vkcore
from vkcore.runtime.vulkan import device, pipelines
from vkcore.testing import assert_matches_eager, assert_same, module_of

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
