import copy
import functools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def kernels(program):
    """The ops that cost a dispatch."""
    free = ("vk.prepack", "aten.view", "aten.slice", "aten.permute", "aten.unsqueeze", "aten.squeeze")
    return {op: count for op, count in program.report.ops.items() if not op.startswith(free)}


class Block(nn.Module):
    def __init__(self, joined):
        super().__init__()
        self.norm, self.joined = nn.RMSNorm(64, eps=1e-5), joined
        nn.init.normal_(self.norm.weight)
        self.gate, self.up, self.both = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(64, 192, bias=False)
        self.down = nn.Linear(96, 64)
        self.heads = nn.ModuleList(nn.Linear(64, width, bias=False) for width in (9, 5, 3))

    def forward(self, x):
        normed = self.norm(x)
        gate, up = self.both(normed).chunk(2, -1) if self.joined else (self.gate(normed), self.up(normed))
        x = x + self.down(F.silu(gate) * up)
        return [head(x) for head in self.heads]


def check_block(joined, quantize, **options):
    block = Block(joined)
    reference = copy.deepcopy(block)
    for weight in reference.parameters() if quantize else ():
        weight.data = dequantized(weight) if weight.ndim == 2 else weight.data
    return assert_matches_elementwise(
        block,
        (torch.randn(1, 3, 64),),
        more_args=[(torch.randn(1, rows, 64) * 300,) for rows in (1, 70)],
        dynamic_shapes=({1: Dim("rows", max=70)},),
        reference=reference,
        quantize=quantize,
        **options,
    )


@pytest.mark.parametrize(("joined", "precision"), [(False, "fp32"), (False, "fp16"), (True, "fp16")])
@pytest.mark.parametrize(("quantize", "op"), [(None, "aten.linear.default"), ("int4", "vk.linear4bit")])
def test_a_gated_block_is_three_projections(joined, precision, quantize, op):
    assert kernels(check_block(joined, quantize, precision=precision)) == {op: 3}


@pytest.mark.parametrize("feature", ["rms-norm", "chains", "merge-projections", "epilogues", "prologues"])
def test_each_fusion_can_be_switched_off(feature):
    assert sum(kernels(check_block(False, "int4", disable=[f"vk-fusion:{feature}"])).values()) > 3


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_projection_without_a_bias_joins_those_that_have_one(quantize):
    class Three(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(64, width, bias=width != 8) for width in (8, 16, 24))

        def forward(self, x):
            return [layer(x) for layer in self.layers]

    module = Three()
    for layer in module.layers:
        layer.weight.data = dequantized(layer.weight) if quantize else layer.weight.data
    assert sum(kernels(assert_matches_eager(module, (torch.randn(5, 64),), quantize=quantize)).values()) == 1
