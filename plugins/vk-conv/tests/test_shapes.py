"""Resize functions give PyTorch's shapes, and refuse what it refuses."""

import itertools

import pytest
import torch

from vkcore.testing import assert_resizes

IMAGE = torch.zeros(1, 2, 5, 6)


def check(name, cases):
    packet, overload = name.split(".")
    assert_resizes(f"aten.{name}", getattr(getattr(torch.ops.aten, packet), overload), cases)


def test_pooling():
    windows = list(
        itertools.product([[0], [1], [2, 3], [4], [7], [2, 2, 2]], [[], [0], [1], [3]], [[-1], [0], [1], [2]])
    )
    both = (False, True)
    maxima = [(IMAGE, *window, [dilation], ceil) for window in windows for dilation in (0, 1, 2) for ceil in both]
    check("max_pool2d_with_indices.default", maxima)
    means = [(IMAGE, *window, ceil, True, divisor) for window in windows for divisor in (None, 0) for ceil in both]
    check("avg_pool2d.default", means)
    inputs = IMAGE, IMAGE[0], IMAGE[0, 0], IMAGE[:0], IMAGE[:, :, :0]
    check("adaptive_max_pool2d.default", itertools.product(inputs, [[2, 9], [-1, 2], [1, 1, 1]]))


@pytest.mark.parametrize("x", [IMAGE, IMAGE[0], IMAGE[:, :, :0]], ids=["image", "unbatched", "empty"])
def test_resizing(x):
    targets = [([3, 9], None), ([0, 2], None), (None, [1.5, 0.34]), (None, [0.1, 1.0]), (None, [2.0]), (None, None)]
    check("upsample_bilinear2d.vec", [(x, size, False, factors) for size, factors in targets])


def test_grid_sampling():
    grids = [torch.zeros(shape) for shape in ((1, 3, 4, 2), (2, 3, 4, 2), (1, 3, 4, 3), (1, 3, 2), (1, 0, 4, 2))]
    check("grid_sampler_2d.default", [(x, grid, 0, 0, False) for x in (IMAGE, IMAGE[..., :0]) for grid in grids])


def test_col2im():
    blocks = [torch.zeros(shape) for shape in ((2, 8, 12), (8, 12), (2, 7, 12), (2, 8, 11), (12,))]
    check("col2im.default", [(x, [4, 5], [2, 2], [1, 1], [0, 0], [step, 1]) for x in blocks for step in (0, 1, 2)])
