"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import nn

from vkcore.plugin import PackedWeight, set_packed_weight
from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_experts" / "checks"
PLUGINS = ["vk-aten", "vk-experts", "vk-fusion", "vk-linear4bit", "vk-prepack", "vk-asserts"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


EXPERTS, SLOTS, COLS, DEPTH = 8, 2, 70, 256


class Experts(nn.Module):
    def __init__(self, is_packed):
        super().__init__()
        self.weight = nn.Parameter(periodic(EXPERTS * COLS, DEPTH) / 16)
        if is_packed:
            codes = periodic(EXPERTS * COLS, DEPTH, below=16).byte().numpy()
            scales = (periodic(EXPERTS * COLS, DEPTH // 32) / 64).half().numpy()
            set_packed_weight(self, "weight", PackedWeight.pack(codes, scales, bits=4, zero=8))

    def product(self, x, chosen, shares):
        stack = self.weight.view(EXPERTS, COLS, DEPTH)
        y = torch.bmm(stack[chosen.flatten()], x.repeat_interleave(SLOTS, 0)[..., None]).squeeze(2)
        return (y.view(*chosen.shape, COLS) * shares[..., None]).sum(1)

    def forward(self, *args):
        return self.product(*args[:3]), self.product(*args[3:])


class Routed(Experts):
    def forward(self, x, logits):
        shares, chosen = logits.softmax(-1).topk(SLOTS)
        return self.product(x, chosen, shares / shares.sum(-1, keepdim=True))


class Grouped(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(periodic(4, 64, 32).bfloat16())

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.stack.mT, ends)


def tokens(count):
    return periodic(count, DEPTH), periodic(count, SLOTS, below=EXPERTS), periodic(count, SLOTS)


torch.manual_seed(0)
# One token takes a mat-vec, and many are sorted into tiles.
for name, is_packed in (("float", False), ("packed", True)):
    write(name, Experts(is_packed), *tokens(1), *tokens(67))
    write(f"{name}-half", Experts(is_packed), *tokens(1), *tokens(67), precision="fp16")
write("route", Routed(False), periodic(3, DEPTH), periodic(3, EXPERTS), feature="routers")
write("grouped", Grouped(), periodic(6, 32).bfloat16(), torch.tensor([1, 1, 4, 6], dtype=torch.int32))
