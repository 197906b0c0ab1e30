import functools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-conv"]
SIZE = (5, 4, 9)
# No image becomes one pixel wide: PyTorch's antialiasing on the CPU then repeats the first row.
TARGETS = [
    {"size": (3, 11, 1)},
    {"size": (5, 8, 4)},
    {"scale_factor": (1.1, 2.1, 0.6)},
    {"scale_factor": (2, 0.55, 17.3)},
]


def resized(x, **options):
    axes = x.dim() - 2
    return [F.interpolate(x, **{key: value[:axes] for key, value in each.items()}, **options) for each in TARGETS]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest(mode):
    inputs = [torch.randn(2, 3, *SIZE[:axes]) for axes in (1, 2, 3)]
    assert_matches_elementwise(lambda xs: [resized(x, mode=mode) for x in xs], [inputs], plugins=PLUGINS, tolerance=0)


@pytest.mark.parametrize(
    ("mode", "axes", "antialias"),
    [
        ("linear", 1, False),
        ("bilinear", 2, False),
        ("trilinear", 3, False),
        ("bicubic", 2, False),
        ("bilinear", 2, True),
        ("bicubic", 2, True),
    ],
)
def test_interpolation(mode, axes, antialias):
    def function(x):
        return [resized(x, mode=mode, align_corners=align, antialias=antialias) for align in (False, True)]

    assert_matches_elementwise(function, [torch.randn(2, 3, *SIZE[:axes])], plugins=PLUGINS)


def test_channels_last_at_sizes_below_the_bounds():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(12, 12, 3, 2, 1, groups=12),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.Upsample((7, 5), mode="bilinear"),
    )
    assert_matches_elementwise(
        model,
        [torch.randn(3, 12, 24, 20)],
        more_args=[[torch.randn(1, 12, 9, 13)]],
        dynamic_shapes=[{0: Dim("batch", max=3), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
        plugins=PLUGINS,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nearest_copies_runs_of_channels(dtype):
    def function(x):
        images = [x[..., start:end].permute(0, 3, 1, 2) for start, end in ((0, 24), (8, 16), (2, 10), (0, 6))]
        return [F.interpolate(x, (7, 9), mode=mode) for x in images for mode in ("nearest", "nearest-exact")]

    assert_matches_elementwise(function, [torch.randn(2, 3, 5, 24).to(dtype)], tolerance=0, atol=0)
