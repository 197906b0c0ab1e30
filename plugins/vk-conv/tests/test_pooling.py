import functools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-conv"]


def test_fixed_windows():
    def function(image, unbatched, volume):
        return (
            F.max_pool2d(image, 3, 2, 1, return_indices=True),
            F.max_pool2d(unbatched, (2, 3), (3, 1), (1, 0), (2, 2), ceil_mode=True, return_indices=True),
            F.max_pool3d(volume, 2, return_indices=True),
            F.avg_pool2d(image, (3, 4), (2, 3), (1, 2), ceil_mode=True),
            F.avg_pool2d(unbatched, 3, 2, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(volume, (1, 2, 3), 1, (0, 1, 1), divisor_override=-7),
        )

    args = torch.randn(2, 3, 10, 9), torch.randn(2, 8, 7), torch.randn(2, 2, 4, 5, 3)
    assert_matches_elementwise(function, args, plugins=PLUGINS)


def test_adaptive_windows():
    def function(image, volume):
        return (
            F.adaptive_avg_pool2d(image, (3, 11)),
            F.adaptive_max_pool2d(image, (4, 2), return_indices=True),
            F.adaptive_avg_pool3d(volume, (3, 2, 4)),
            F.adaptive_max_pool3d(volume, (1, 3, 2), return_indices=True),
        )

    assert_matches_elementwise(function, [torch.randn(2, 3, 10, 9), torch.randn(2, 4, 5, 3)], plugins=PLUGINS)


def test_windows_larger_than_a_drivers_longest_loop():
    def function(x):
        return F.adaptive_max_pool2d(x, (1, 2), return_indices=True), F.avg_pool2d(x, (500, 300))

    assert_matches_elementwise(function, [torch.randint(99, (1, 2, 500, 601)).float()], plugins=PLUGINS)


def test_ties_nans_and_infinities():
    choices = torch.tensor([-torch.inf, -torch.inf, -torch.inf, -0.0, 0.0, 1.0, torch.inf, torch.nan])
    x = choices[torch.randint(8, (1, 2, 40, 40))]
    x[0, 0, :4, :4] = -torch.inf
    assert_matches_elementwise(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [x], plugins=PLUGINS)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_channels_last_at_sizes_below_the_bounds(precision):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(12, 12, 3, 2, 1, groups=12), torch.nn.MaxPool2d(3, 2, 1), torch.nn.AdaptiveAvgPool2d((2, 3))
    )
    assert_matches_elementwise(
        model,
        [torch.randn(3, 12, 24, 20)],
        more_args=[[torch.randn(1, 12, 9, 13)]],
        dynamic_shapes=[{0: Dim("batch", max=3), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
        plugins=PLUGINS,
        precision=precision,
    )
