"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_asserts" / "checks"
PLUGINS = ["vk-aten", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def asserted(x):
    torch._assert_async(x[0] < 100)
    return x + 1


torch.manual_seed(0)
write("require", asserted, periodic(100))
