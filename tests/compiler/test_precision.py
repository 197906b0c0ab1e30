"""Which tensors precision="fp16" stores as halves."""

import pytest
import torch
from torch import nn

from vkcore.testing import assert_matches_eager

pytestmark = pytest.mark.usefixtures("basic_plugins")


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("total", "twin", "operand", "earlier", "shifted", "cache"):
            self.register_buffer(name, torch.zeros(4, 4))

    def forward(self, x):
        exact = self.total * 2, self.twin * 2, self.earlier * 2
        products = [(self.operand @ self.shifted).isnan(), (self.cache @ self.cache).isnan()]
        self.total.copy_((self.total + x * 1e5).t())
        self.earlier.copy_(self.shifted)
        self.shifted.copy_(x + 2)
        self.twin.copy_(x + 1)
        self.operand.copy_(x + 1)
        self.cache.copy_(x + 3)
        return exact, products


def test_a_buffer_that_stays_float32_never_takes_its_value_from_halves():
    args, *more = [(torch.randn(4, 4),) for _ in range(3)]
    program = assert_matches_eager(Buffers(), args, more_args=more, precision="fp16", tolerance=1e-6)
    halves = {target.name for target in program.graph.updates if target.dtype == "float16"}
    assert "cache" in halves and not halves & {"total", "twin", "earlier", "shifted"}
