import pytest
import torch
import torch.nn.functional as F
from torch import nn
from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager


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
    program = assert_matches_eager(
        model,
        (torch.randn(1, 1056),),
        reference=lambda x: F.silu(x @ gate.T) * (x @ up.T),
        quantize="int4",
        precision=precision,
    )
    assert program.report.ops == {"vk.linear4bit": 1}
