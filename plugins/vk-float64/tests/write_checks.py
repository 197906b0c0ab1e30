"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_float64" / "checks"
PLUGINS = ["vk-aten", "vk-float64", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def arithmetic(x):
    """Float32 would lose all of the first result, and the phase of the second."""
    wide = x.double()
    return ((wide + 1e9) - 1e9).float(), (wide * 1e9 / 3).sin().float()


torch.manual_seed(0)
write("float64", arithmetic, periodic(200))
