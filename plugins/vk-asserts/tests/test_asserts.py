import numpy as np
import pytest
import torch
from torch.export import Dim

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, isolated_registry, module_of


@pytest.fixture(autouse=True)
def plugins():
    with isolated_registry("vk-asserts", "vk-aten", "vk-symint"):
        yield


def test_metadata_asserts_vanish():
    report = assert_matches_eager(lambda x: x.to(torch.float16).to(torch.float32) + 1, [torch.randn(3)]).report
    assert report.rewrites["vk-asserts"] == 2
    assert not any("assert" in op for op in report.ops)


def bounded(x, position):
    y = x.sin()
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + x.shape[0] <= 8)
    return y * start


@pytest.mark.parametrize("disable", [[], ["vk-asserts:lower_asserts"]])
def test_conditions_on_integers_are_checked(disable):
    args, shapes = (torch.randn(3), torch.tensor(2)), ({0: Dim("n", max=8)}, None)
    more = [(torch.randn(8), torch.tensor(0)), (torch.randn(1), torch.tensor(7))]
    program = assert_matches_eager(bounded, args, more_args=more, dynamic_shapes=shapes, disable=disable, fallback=True)
    assert program.report.partitions == 1
    if disable:
        assert "vk-asserts calls it ephemeral" in program.report.reasons["aten._assert_scalar.default"][0]
    else:
        assert (program.report.cpu_ops, len(program.report.ops)) == ({}, 2)
    with vkcore.load(program) as model:
        spelled = r"item\(position\) \+ x.shape\[0\] <= 8 \(9 <= 8 is false\)"
        with pytest.raises(vkcore.VkcoreError, match="assert" if disable else spelled):
            model(torch.randn(4), torch.tensor(5))
        with pytest.raises(vkcore.VkcoreError, match=">= 0"):
            model(torch.randn(4), torch.tensor(-1))
        assert_same(model(*args), bounded(*args))


def test_ranges_are_checked():
    def function(position):
        torch.sym_constrain_range(length := position.item(), min=1, max=5)
        return torch.ones(length)

    with vkcore.load(assert_matches_eager(function, [torch.tensor(2)], more_args=[[torch.tensor(5)]])) as model:
        for bad in (0, 6):
            with pytest.raises(vkcore.VkcoreError, match=f"{bad} [<>]= "):
                model(torch.tensor(bad))


def test_an_assert_on_what_the_gpu_computes_fails_the_call_and_spares_the_buffers():
    class Accumulator(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x
            torch._assert_async((x.exp() < 10).all(), "x must be small {}")
            torch._assert_async(x[0] - 2, "x[0] - 2 must be nonzero")
            return self.total * 2

    program = assert_matches_eager(Accumulator(), [torch.ones(3)])
    assert (program.report.partitions, program.report.ops["vk.require"]) == (1, 2)
    with vkcore.load(program) as model:
        model(torch.ones(3))
        for bad, message in ((5.0, "x must be small { }"), (2.0, "nonzero")):
            with pytest.raises(vkcore.VkcoreError, match=message) as caught:
                model(torch.full((3,), bad))
            assert "reset" not in str(caught.value)
        assert_same(model(torch.ones(3)), torch.full((3,), 4.0))


@pytest.mark.parametrize("check", [torch._check_tensor_all, lambda flags: torch._check(flags._is_any_true().item())])
def test_a_check_of_a_tensors_item_waits_for_nothing(check):
    def function(x, ids):
        y = x.exp()
        check(y < 10)
        check(ids < 5)
        return y + 1

    good = torch.ones(3), torch.tensor([1, 4])
    program = assert_matches_eager(function, good)
    assert program.report.ops["vk.require"] == 1 and not program.graph.find("aten._local_scalar_dense.default")
    with vkcore.load(program) as model:
        for name, bad in (("x", (good[0] * 5, good[1])), ("ids", (good[0], good[1] + 5))):
            with pytest.raises(vkcore.VkcoreError, match=rf"item\({name}\) must be true"):
                model(*bad)


def test_a_check_that_an_item_is_false_stays_one():
    def function(x):
        torch._check(torch.sym_not((x.exp() > 10).any().item()))
        return x + 1

    with vkcore.load(assert_matches_eager(function, [torch.ones(3)])) as model, pytest.raises(vkcore.VkcoreError):
        model(torch.full((3,), 5.0))


def test_an_assert_on_an_integer_input_costs_no_dispatch():
    def function(x, ids):
        torch._assert_async((ids < 5).all(), "ids must be below 5")
        return x + 1

    program = vkcore.compile(module_of(function), (torch.ones(2), torch.tensor([1, 4])), fallback=False)
    assert len(program.report.ops) == 1
    with vkcore.load(program) as model:
        assert model(np.ones(2, np.float32), np.array([0, 4])).tolist() == [2, 2]
        with pytest.raises(vkcore.VkcoreError, match="ids must be below 5"):
            model(np.ones(2, np.float32), np.array([0, 5]))
