"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_symint" / "checks"
PLUGINS = ["vk-aten", "vk-symint", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def window(table, position):
    start = position[0].item()
    torch._check(start >= 0)
    torch._check(start + 9 <= len(table))
    return table.narrow(0, start, 9)


torch.manual_seed(0)
write("window", window, periodic(40, 33), torch.tensor([17]), feature="windows")
