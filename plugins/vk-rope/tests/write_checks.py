"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_rope" / "checks"
PLUGINS = ["vk-aten", "vk-rope"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def rotations(x, cos, sin):
    first, second = x.chunk(2, -1)
    even, odd, c, s = x[..., 0::2], x[..., 1::2], cos[..., :32], sin[..., :32]
    pairs = torch.stack([even * c - odd * s, even * s + odd * c], -1).reshape(x.shape)
    return x * cos + torch.cat([-second, first], -1) * sin, pairs


torch.manual_seed(0)
write("rope", rotations, periodic(2, 3, 19, 64), periodic(19, 64), periodic(19, 64))
