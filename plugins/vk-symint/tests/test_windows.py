import functools

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


@pytest.fixture(autouse=True)
def plugins():
    with isolated_registry("vk-symint", "vk-aten", "vk-asserts", "vk-prepack"):
        yield


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(2, 16, 3))
        self.register_buffer("table", torch.randn(16, 3))

    def forward(self, k, input_pos):
        pos, n = input_pos[0].item(), k.shape[1]
        torch._check(pos >= 0)
        torch._check(pos + n <= 16)
        self.cache.narrow(1, pos, n).copy_(k * self.table.narrow(0, pos, n))
        return self.cache.cumsum(1) + input_pos


def step(n, pos):
    return torch.randn(2, n, 3), torch.tensor([pos])


@pytest.mark.parametrize("disable", [[], ["vk-symint:windows"], ["vk-symint:host_reads"]])
def test_a_cache_written_at_a_position(disable):
    more = [step(1, 5), step(8, 6), step(2, 14), step(1, 15), step(1, 0)]
    shapes = ({1: Dim("n", min=1, max=8)}, None)
    program = assert_matches_elementwise(Cache(), step(5, 0), more_args=more, dynamic_shapes=shapes, disable=disable)
    if disable:
        return
    assert program.report.partitions == 1
    with vkcore.load(program) as model:
        for pos in range(16):
            model(*step(1, pos))
        assert model.stats["recordings"] == 1
        before = model.read_buffer("cache")
        for n, pos in ((1, 16), (3, 14), (1, -1), (1, 2**62)):
            with pytest.raises(vkcore.VkcoreError, match="input_pos") as caught:
                model(*step(n, pos))
            assert "reset" not in str(caught.value)
        np.testing.assert_array_equal(model.read_buffer("cache"), before)


def test_selects_and_slices_follow_pythons_rules():
    def function(x, p):
        i = p.item()
        y = x.clone()
        y.select(1, i).copy_(x[:, 0] + 1)
        return x.t().select(0, i), x[1, i:], x[:, : i + 1][:, i - 1 :].sum(1), y

    x = torch.randn(3, 5)
    program = assert_matches_elementwise(
        function, (x, torch.tensor(2)), more_args=[(x, torch.tensor(i)) for i in (0, 4, -2)]
    )
    assert program.report.partitions == 1
    assert {"vk.read_window", "vk.write_window"} <= program.report.ops.keys()
    with vkcore.load(program) as model:
        for bad in (5, -6):
            with pytest.raises(vkcore.VkcoreError, match=str(bad)):
                model(x, torch.tensor(bad))
        assert_same(model(x, torch.tensor(-5)), function(x, torch.tensor(-5)))


def test_a_position_kept_in_a_buffer():
    class Log(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(4, 2))
            self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

        def forward(self, x):
            self.rows.select(0, (self.count % 4).item()).copy_(x)
            self.count += 1
            return self.rows * 1.5

    program = assert_matches_elementwise(Log(), [torch.randn(2)], more_args=[[torch.randn(2)] for _ in range(6)])
    assert program.report.partitions == 1
