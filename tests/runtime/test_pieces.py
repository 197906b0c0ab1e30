"""A long call reaches the device as several short submissions."""

import pytest
import torch

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.commands import Commands, Fence
from vkcore.testing import assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")


def products(a, b):
    return ((a @ b).tanh() @ b.T).softmax(-1)


@pytest.fixture
def submissions(monkeypatch):
    """The workgroups of each dispatch of each submission."""
    dispatch, submit, found = Commands.dispatch, Fence.submit, []

    def noting_dispatch(commands, pipeline, push, groups):
        vars(commands).setdefault("groups", []).append(groups)
        dispatch(commands, pipeline, push, groups)

    def noting_submit(fence, commands):
        if groups := getattr(commands, "groups", None):
            found.append(groups)
        submit(fence, commands)

    monkeypatch.setattr(Commands, "dispatch", noting_dispatch)
    monkeypatch.setattr(Fence, "submit", noting_submit)
    return found


# In the second, workgroups share a tile's depth, and so hand their sums to one in a later submission.
@pytest.mark.parametrize("rows, depth, cols", [(257, 70, 200), (70, 20000, 9)])
@pytest.mark.parametrize("check", [False, True])
def test_a_dispatch_too_large_for_one_piece_is_divided(rows, depth, cols, check, submissions, monkeypatch):
    args = torch.randn(rows, depth), torch.randn(depth, cols) / depth**0.5
    program = vkcore.compile(module_of(products), args, fallback=False)
    with vkcore.load(program, check=False) as model:
        whole = model(*args)
    groups = submissions[-1]
    submissions.clear()
    monkeypatch.setenv("VKCORE_PIECE_GFLOP", "0.002")
    with vkcore.load(program, check=check) as model:
        assert torch.equal(model(*args), whole)
        assert sum(map(sum, submissions)) == sum(groups) and sum(map(len, submissions)) > len(groups)
        assert len(submissions) >= 5
        queued = [model.submit(args[0] * scale, args[1]) for scale in (1, 2, 3)]
        for scale, pending in enumerate(queued, start=1):
            assert_same(pending.result(), products(args[0] * scale, args[1]))
        assert [timing.groups for timing in profile(model, args, {}, repeats=1)] == groups


def test_a_call_whose_later_piece_is_refused_leaves_the_model_right(monkeypatch):
    """Some of the workgroups that share a tile have then been counted, and the rest have not."""
    args, submit = (torch.randn(70, 20000), torch.randn(20000, 9) / 141), Fence.submit
    monkeypatch.setenv("VKCORE_PIECE_GFLOP", "0.002")
    with vkcore.load(vkcore.compile(module_of(torch.mm), args, fallback=False), check=False) as model:
        expected, pieces = model(*args), model._session.executor.workspace.slots[0].earlier_fences
        for refused in pieces[-4:]:

            def failing(fence, commands, refused=refused):
                if fence is refused:
                    raise vk.VulkanError("vkQueueSubmit", vk.lib.VK_ERROR_OUT_OF_HOST_MEMORY)
                submit(fence, commands)

            with monkeypatch.context() as patch, pytest.raises(vkcore.VkcoreError, match="out of memory"):
                patch.setattr(Fence, "submit", failing)
                model(-args[0], args[1])
            assert torch.equal(model(*args), expected)


def test_a_short_call_is_one_submission(program, eager, submissions):
    with vkcore.load(program, check=False) as model:
        model(*eager.inputs())
        submissions.clear()
        model(*eager.inputs())
    assert len(submissions) == 1


@pytest.mark.parametrize("text", ["0", "-1", "nan", "much"])
def test_a_senseless_budget(text, program, eager, monkeypatch):
    monkeypatch.setenv("VKCORE_PIECE_GFLOP", text)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="VKCORE_PIECE_GFLOP must be"):
        model(*eager.inputs())
