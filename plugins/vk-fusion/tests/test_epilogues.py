import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def kernels(program):
    """The ops that cost a dispatch."""
    free = ("vk.prepack", "aten.view", "aten.slice", "aten.permute", "aten.unsqueeze", "aten.squeeze")
    return {op: count for op, count in program.report.ops.items() if not op.startswith(free)}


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
    left = kernels(assert_matches_elementwise(Operands(), inputs))
    assert left.pop("aten.linear.default") == 3 and left.pop("aten.relu.default") == 1
    assert set(left) <= {"aten.select.int"}


class Gate(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.gate, self.up = (nn.Linear(depth, width, bias=False) for _ in range(2))

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gate_wide_enough_to_fill_a_large_gpu(precision):
    model = Gate(1056, 9001).requires_grad_(False)
    gate, up = dequantized(model.gate.weight), dequantized(model.up.weight)
    program = assert_matches_elementwise(
        model,
        (torch.randn(1, 1056),),
        reference=lambda x: F.silu(x @ gate.T) * (x @ up.T),
        quantize="int4",
        precision=precision,
    )
    assert program.report.ops == {"vk.linear4bit": 1}
