import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager


def kernels(program):
    """The ops that cost a dispatch."""
    free = ("vk.prepack", "aten.view", "aten.slice", "aten.permute", "aten.unsqueeze", "aten.squeeze")
    return {op: count for op, count in program.report.ops.items() if not op.startswith(free)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_chain_is_one_dispatch(dtype):
    def model(x, y):
        inner = x * 2 + y
        return torch.where(inner > 0.5, inner.tanh(), inner * x).relu()

    program = assert_matches_eager(model, (torch.randn(3, 5, 7).to(dtype).transpose(0, 1), torch.randn(7).to(dtype)))
    assert kernels(program) == {"vk.elementwise": 1}


def test_long_wide_and_shared_chains_are_cut():
    def model(xs):
        total = shared = xs[0].sin() + 1
        for number, x in enumerate(xs * 2):
            total = (total * x + number).cos()
        return total, shared

    program = assert_matches_eager(model, ([torch.randn(4, 5) for _ in range(9)],))
    assert 4 <= kernels(program)["vk.elementwise"] <= 8


def test_roundings_and_integers_inside_a_chain_are_kept():
    def model(x, n):
        return (x * 3).half().float() - x * 3, (x * 9).int().float() + 0.5, (n + 1) * 3 - n

    assert_matches_eager(model, (torch.randn(50), torch.tensor([2**40 + 1, -7])), tolerance=1e-6)


NORMS = {
    "power": lambda x, w: w * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype),
    "product": lambda x, w: x * torch.rsqrt(torch.mean(x * x, dim=2, keepdim=True) + 0.5) * w,
    "division": lambda x, w: x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * w,
    "built-in": lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("width", "dtype"), [(1031, torch.float32), (12, torch.float16)])
def test_rms_norms_are_fused(name, width, dtype):
    program = assert_matches_eager(NORMS[name], (torch.randn(2, 3, width).to(dtype), torch.randn(width).to(dtype)))
    assert program.report.ops["vk.rms_norm"] == 1 and "aten.mean.dim" not in program.report.ops


def test_a_norm_over_another_axis_is_left_alone_and_a_wider_weight_stays_outside():
    def model(x, w):
        return x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(), NORMS["power"](x, w)

    program = assert_matches_eager(model, (torch.randn(2, 4, 4), torch.randn(4, 1)))
    assert program.report.ops["vk.rms_norm"] == program.report.ops["aten.mean.dim"] == 1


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
    return assert_matches_eager(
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


class Operands(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 6) for _ in range(3))

    def forward(self, x, y, z, per_row, whole):
        shared = self.layers[2](z)
        through_view = self.layers[1](y.view(-1, 32)).view(2, 5, 6)
        scaled = self.layers[0](x) * per_row + whole.transpose(0, 1) - per_row[0, 0]
        return scaled, F.gelu(through_view) + whole.transpose(0, 1), shared.relu(), shared


def test_epilogue_operands_of_any_layout_and_results_that_others_need():
    inputs = [torch.randn(shape) for shape in [(2, 5, 32)] * 3 + [(5, 1), (5, 2, 6)]]
    left = kernels(assert_matches_eager(Operands(), inputs))
    assert left.pop("aten.linear.default") == 3 and left.pop("aten.relu.default") == 1
    assert set(left) <= {"aten.select.int"}


class LastRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(8, eps=1e-5), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, per_row):
        mixed = x.cumsum(1)
        y = mixed + self.down(self.up(self.norm(mixed)).relu()) * per_row
        return y[:, -1:], self.up(x)[..., 2:], (x.sin() + 1)[:, ::2], x.sin()


def test_only_kept_rows_are_computed():
    rows = Dim("rows", min=3, max=9)
    program = assert_matches_eager(
        LastRow(),
        (torch.randn(2, 5, 8), torch.randn(5, 1)),
        more_args=[(torch.randn(2, 9, 8), torch.randn(9, 1))],
        dynamic_shapes=({1: rows}, {0: rows}),
    )
    assert sum(node.output.shape[1] == 1 for node in program.graph.find("aten.linear.default")) == 2
