"""The checking mode catches planted races and overruns."""

import dataclasses
import types

import pytest
import torch

import vkcore
from vkcore.plugin import OpImpl, ResizeFn, hookimpl
from vkcore.runtime import checking
from vkcore.runtime.planning import arena, plan
from vkcore.runtime.vulkan.commands import Commands
from vkcore.testing import isolated_registry


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Large models are checked in a cheaper way."""
    if request.param == "large":
        monkeypatch.setattr(checking, "SMALL_BYTES", 0)
    return request.param


def test_a_barrier_left_out_of_the_recording(program, eager, monkeypatch):
    barrier, calls = Commands.barrier, iter(range(1000))
    monkeypatch.setattr(Commands, "barrier", lambda commands: next(calls) == 1 or barrier(commands))
    with vkcore.load(program, check=True) as model, pytest.raises(vkcore.VkcoreError, match="Missing barrier"):
        model(*eager.inputs())


def test_a_schedule_that_ignores_hazards(program, eager, monkeypatch):
    monkeypatch.setattr(plan, "schedule", lambda steps, status: [steps])
    with vkcore.load(program, check=True) as model, pytest.raises(vkcore.VkcoreError, match="Missing barrier"):
        model(*eager.inputs())


def test_a_memory_plan_that_overlaps_live_tensors(program, eager, monkeypatch):
    monkeypatch.setattr(arena, "_first_gap", lambda *_: 0)
    with vkcore.load(program, check=True) as model, pytest.raises(vkcore.VkcoreError, match="Missing barrier"):
        model(*eager.inputs())


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randn(4, 5))

    def forward(self, x):
        return torch.atan2(x, self.weight)


def run_with(build):
    """Runs `build` as the kernel of an op."""
    hooks = types.SimpleNamespace(
        vk_op_impl=hookimpl(lambda: [OpImpl("aten.atan2.default", build)]),
        vk_resize_fn=hookimpl(lambda: [ResizeFn("aten.atan2.default", lambda x, _: x.shape)]),
    )
    with isolated_registry("vk-prepack", extra={"planted": hooks}):
        x = torch.randn(4, 5)
        with vkcore.load(vkcore.compile(Scaled(), (x,), fallback=False), check=True) as model:
            return x, model(x)


def past_the_end(call, x, weight):
    call.copy(weight, call.output())
    call._dispatches[-1].params["y"] = dataclasses.replace(call.output(), offset=4)


def into_an_undeclared_column(call, x, weight):
    call.copy(x.narrow(1, 0, 1).broadcast_to(x.shape), call.output())
    call._dispatches[-1].writes = [call.output().narrow(1, 0, 4)]


def into_its_input(call, x, weight):
    call.copy(weight, x)
    call._dispatches[-1].writes = [call.output()]
    call._dispatches[-1].reads.append(x)


def into_a_weight(call, x, weight):
    call.copy(x, weight)
    call.copy(x, call.output())


def before_the_start(call, x, weight):
    call.copy(x, call.output())
    call._dispatches[-1].params["y"] = dataclasses.replace(call.output(), offset=-4)


@pytest.mark.parametrize(
    "build", [past_the_end, before_the_start, into_an_undeclared_column, into_its_input, into_a_weight]
)
def test_a_planted_overrun(build, size):
    with pytest.raises(vkcore.VkcoreError, match="Overrun") as caught:
        run_with(build)
    if size == "small" or build not in (into_its_input, into_a_weight):
        assert "aten.atan2.default" in str(caught.value)


def test_what_a_kernel_leaves_unwritten_is_nan(size):
    def build(call, x, weight):
        call.copy(x.narrow(0, 0, 3), call.output().narrow(0, 0, 3))

    x, y = run_with(build)
    assert torch.equal(y[:3], x[:3]) and y[3].isnan().all()


def test_a_sound_model_passes(program, eager, size):
    with vkcore.load(program, check=True) as model:
        for count in (3, 64, 3):
            args = eager.inputs(count)
            torch.testing.assert_close(model(*args), eager(*args), atol=1e-3, rtol=1e-4)
