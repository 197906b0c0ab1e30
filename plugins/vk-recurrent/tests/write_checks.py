"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from vk_recurrent.torch_ops import causal_convolution, delta_rule, selective_scan

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_recurrent" / "checks"
PLUGINS = ["vk-recurrent"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def positions(rows):
    """One sequence begins, and the other goes on from its state."""
    return torch.tensor([[0], [7]]) + torch.arange(rows)


def convolve(x, weight, bias, state, positions):
    return causal_convolution(x, weight, bias, True, state, positions)


def delta(q, k, v, log_decay, beta, state, positions):
    return delta_rule(q, k, v, log_decay, beta, True, state, positions)


torch.manual_seed(0)
write(
    "convolution", convolve, periodic(2, 21, 131), periodic(131, 4), periodic(131), periodic(2, 131, 4), positions(21)
)
for name, rows in (("delta-step", 1), ("delta-blocks", 37)):
    qkv = periodic(2, rows, 1, 128), periodic(2, rows, 1, 128), periodic(2, rows, 2, 20)
    gates = -periodic(2, rows, 2).sigmoid() / 4, periodic(2, rows, 2).sigmoid()
    write(name, delta, *qkv, *gates, periodic(2, 2, 128, 20), positions(rows))
steps, decays = periodic(2, 21, 4).sigmoid(), -periodic(4).sigmoid()
others = periodic(2, 21, 2, 128), periodic(2, 21, 2, 128), periodic(4), periodic(2, 4, 6, 128), positions(21)
write("selective-scan", lambda *args: selective_scan(*args), periodic(2, 21, 24), steps, decays, *others)
