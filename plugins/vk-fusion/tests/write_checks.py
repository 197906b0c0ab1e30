"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_fusion" / "checks"
PLUGINS = ["vk-aten", "vk-fusion", "vk-prepack"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = (nn.Parameter(periodic(67, 320) / 16) for _ in range(2))

    def forward(self, x):
        x = F.rms_norm(x, x.shape[1:], eps=1e-5)
        return F.silu(F.linear(x, self.gate)) * F.linear(x, self.up)


def norms(short, long, gains):
    return F.rms_norm(short, (67,), eps=1e-5), F.rms_norm(long, (4096,), gains, 1e-5)


def chain(x, y):
    return torch.where(x > 0.1, F.silu(x) * y, x.tanh() - y) / (y.square() + 1).sqrt()


torch.manual_seed(0)
write("rms-norm", norms, periodic(9, 67), periodic(3, 4096), periodic(4096), feature="rms-norm")
write("chain", chain, periodic(37, 129), periodic(129), feature="chains")
write("gate", Gated(), periodic(1, 320))
write("gate-rows", Gated(), periodic(37, 320), precision="fp16")
