"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import nn

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_rnn" / "checks"
PLUGINS = ["vk-aten", "vk-prepack", "vk-rnn", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


class Layers(nn.Module):
    """One workgroup takes all the steps of the small layer. The large one takes a dispatch a step."""

    def __init__(self):
        super().__init__()
        self.small, self.large = nn.GRU(8, 20), nn.LSTM(8, 132)
        for parameter in self.parameters():
            parameter.data = periodic(*parameter.shape) / 8

    def forward(self, x):
        return self.small(x)[0], self.large(x)[0]


torch.manual_seed(0)
write("recurrence", Layers(), periodic(4, 1, 8), feature="recurrence")
