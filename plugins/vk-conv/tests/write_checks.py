"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_conv" / "checks"
PLUGINS = ["vk-aten", "vk-conv", "vk-prepack"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def filled(layer):
    for parameter in layer.parameters():
        parameter.data = periodic(*parameter.shape) / 8
    return layer


def variable_weights(x, weight, other):
    return F.conv2d(x, weight, stride=2, padding=1), F.conv_transpose2d(x, other, stride=2)


def pooling(x):
    return *F.max_pool2d(x, 3, 2, 1, return_indices=True), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x + 1, 1)


def resampling(x, grid):
    folded = F.fold(x.flatten(2), (14, 12), 2)
    return F.interpolate(x, (29, 20), mode="bilinear"), F.grid_sample(x, grid, align_corners=False), folded


torch.manual_seed(0)
write("convolution", variable_weights, periodic(2, 3, 19, 17), periodic(21, 3, 3, 3), periodic(3, 18, 2, 2))
write("convolution-half", filled(nn.Conv2d(64, 72, 3, padding=1)), periodic(1, 64, 19, 17), precision="fp16")
write("depthwise", filled(nn.Conv2d(24, 24, 3, padding=1, groups=24)), periodic(2, 24, 19, 17))
write("pooling", pooling, periodic(1, 6, 25, 27))
write("resampling", resampling, periodic(1, 8, 13, 11), periodic(1, 9, 7, 2) / 2)
