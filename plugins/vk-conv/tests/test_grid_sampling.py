import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-conv"]
SIZE = (5, 4, 9)


@pytest.mark.parametrize(
    ("mode", "axes"), [("bilinear", 2), ("nearest", 2), ("bicubic", 2), ("bilinear", 3), ("nearest", 3)]
)
def test_grid_sample(mode, axes):
    def function(x, grid):
        options = itertools.product(["zeros", "border", "reflection"], [False, True])
        return [F.grid_sample(x, grid, mode, outside, align) for outside, align in options]

    grid = 1.5 * torch.randn(2, *(6, 7, 2)[:axes], axes)
    assert_matches_elementwise(function, [torch.randn(2, 3, *(5, 4, 1)[:axes]), grid], plugins=PLUGINS)


@pytest.mark.parametrize("axes", [2, 3])
def test_grid_positions_far_outside(axes):
    def function(x, grid):
        return [F.grid_sample(x, grid, mode, "zeros", False) for mode in ("bilinear", "nearest")]

    choices = torch.tensor([0.3, -0.4, 0.1, 1e30, -1e12, torch.inf, torch.nan])
    grid = choices[torch.randint(7, (1, *(9, 8, 2)[:axes], axes))]
    assert_matches_elementwise(function, [torch.randn(1, 2, *SIZE[:axes]), grid], plugins=PLUGINS)
