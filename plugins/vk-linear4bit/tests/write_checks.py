"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import nn

from vkcore.plugin import PackedWeight, set_packed_weight
from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_linear4bit" / "checks"
PLUGINS = ["vk-aten", "vk-fusion", "vk-linear4bit", "vk-prepack"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def packed(layer, bits=4, group=32, factors=0, table=False, offsets=False):
    """Gives the layer a periodic weight. `factors` is how many weights share an int8 factor, as in GGUF's K-quants."""
    (cols, depth), levels = layer.weight.shape, 1 << bits
    size = 4 / levels / depth**0.5 / (20 if factors else 1)
    scales, shifts = ((periodic(cols, depth // group) * size).half().numpy() for _ in range(2))
    parts = {"table": torch.randn(levels).numpy() * levels / 4} if table else {"zero": levels // 2}
    parts |= {"offsets": shifts} if offsets else {}
    for name in ["scale_factors", "offset_factors"][: bool(factors) * (1 + offsets)]:
        parts[name] = periodic(cols, depth // factors, below=40).char().numpy()
    # The rows repeat too, so that the scales and the factors, which are interleaved, still compress.
    weight = PackedWeight.pack(periodic(cols, depth, below=levels).byte().numpy(), scales, bits=bits, **parts)
    set_packed_weight(layer, "weight", weight.rows(torch.arange(cols).numpy() % 31))
    return layer


def linear(depth, cols, **format):
    return packed(nn.Linear(depth, cols, bias=False), **format)


class Each(nn.ModuleList):
    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def write_layers(name, *layers, precision="fp16", **options):
    """Each of `layers` is a count of rows and a layer."""
    inputs = [periodic(rows, layer.in_features) for rows, layer in layers]
    write(name, Each(layer for _, layer in layers), *inputs, precision=precision, **options)


class Gated(nn.Module):
    """A norm before the product and a gate after it, which the kernels apply. Given a residual, they add that too."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.RMSNorm(576, 1e-5), nn.RMSNorm(576, 1e-5)
        self.first.weight.data, self.second.weight.data = periodic(576), periodic(576)
        self.gate, self.up = linear(576, 131, **Q4_K | {"group": 64}), linear(576, 131, **Q4_K | {"group": 64})

    def forward(self, x, residual=None):
        x = self.second(x if residual is None else residual + self.first(x))
        return nn.functional.silu(self.gate(x)) * self.up(x)


Q4_K, Q6_K = {"group": 256, "factors": 32, "offsets": True}, {"bits": 6, "group": 256, "factors": 16}
torch.manual_seed(0)
write_layers("matvec", (1, linear(2048, 1031, **Q4_K)), (3, linear(576, 131, bits=8)), precision="fp32")
write_layers("matvec-half", (1, linear(2048, 1031, **Q4_K)), (2, linear(576, 131)), (1, linear(96, 20_003)))
formats = [Q6_K, {"bits": 5, "offsets": True}, {"bits": 8}, {"table": True}]
write_layers("matvec-formats", *[(1, linear(512, 131, **format)) for format in formats])
# The second layer is so deep that workgroups split it, and their subgroups share the input.
write_layers("few-rows", (5, linear(512, 131, **Q6_K)), (15, linear(12_544, 133, **Q4_K)))
write_layers("tiles", (70, linear(160, 131, offsets=True)), precision="fp32")
write_layers("tiles-half", (130, linear(256, 197, **Q4_K)), (40, linear(8192, 64)))
write("gate", Gated(), periodic(1, 576), precision="fp16")
for name, rows in (("branch", 1), ("branch-rows", 6)):
    write(name, Gated(), periodic(rows, 576), periodic(rows, 576), feature="add-branches")
write("embedding", packed(nn.Embedding(50, 256), **Q6_K), periodic(9, below=50))
write_layers("flops-small", (512, linear(512, 512)), measures="flops")
write_layers("flops-large", (8192, linear(2048, 2048)), measures="flops")
