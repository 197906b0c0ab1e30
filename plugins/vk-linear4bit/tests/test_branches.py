import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from vk_linear4bit import dequantized

from vkcore.testing import assert_matches_eager


def norm(width, eps=1e-3):
    layer = nn.RMSNorm(width, eps)
    layer.weight.data.uniform_(0.5, 1.5)
    return layer


class Sandwich(nn.Module):
    """The end of one block and the start of the next."""

    def __init__(self, width, second):
        super().__init__()
        self.first, self.second = norm(width), second
        self.gate, self.up = (nn.Linear(width, 37) for _ in range(2))

    def forward(self, residual, branch):
        total = residual + self.first(branch)
        x = self.second(total)
        return F.gelu(self.gate(x), approximate="tanh") * self.up(x), total


class Twice(Sandwich):
    def forward(self, residual, branch):
        return [layer(self.second(residual + self.first(branch))) for layer in (self.gate, self.up)]


class Gated(Sandwich):
    def forward(self, residual, branch):
        total = residual + self.first(branch)
        return self.up(self.second(total)) * total[..., :37].cumsum(-1)


class Broadcast(Sandwich):
    def forward(self, residual, branch):
        return super().forward(residual[0], branch)


def check(model, width, rows=(1, 2, 9), **options):
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        weight.data = dequantized(weight) if weight.ndim == 2 else weight.data
    length = Dim("rows", max=9)
    # A branch may be too large for float16, or so small that eps counts.
    more = [(torch.randn(count, width), torch.randn(count, width) * size) for count in rows for size in (1e6, 0.02)]
    return assert_matches_eager(
        model,
        tuple(torch.randn(2, 3, width)),
        more_args=more,
        dynamic_shapes=({0: length}, {0: length}),
        reference=reference,
        quantize="int4",
        **options,
    )


@pytest.mark.parametrize("normalizes_twice", [True, False])
@pytest.mark.parametrize(("width", "precision"), [(32, "fp32"), (1152, "fp16"), (2080, "fp32"), (8192, "fp16")])
def test_a_branch_is_added_by_the_layers_that_read_the_total(width, precision, normalizes_twice):
    model = Sandwich(width, norm(width) if normalizes_twice else nn.Identity())
    ops = check(model, width, precision=precision).report.ops
    assert {op: count for op, count in ops.items() if op != "vk.prepack"} == {"vk.linear4bit": 1}


def test_two_layers_may_read_the_total_and_nothing_else_need():
    ops = check(Twice(64, norm(64)), 64, disable=["vk-fusion:merge-projections"]).report.ops
    assert ops["vk.linear4bit"] == 2 and "vk.rms_norm" not in ops


@pytest.mark.parametrize(
    ("kind", "width", "eps", "disable"),
    [
        (Sandwich, 64, 0.5, []),
        (Sandwich, 8224, 1e-3, []),
        (Gated, 64, 1e-3, []),
        (Broadcast, 64, 1e-3, []),
        (Sandwich, 64, 1e-3, ["vk-linear4bit:add-branches"]),
    ],
)
def test_otherwise_the_norm_adds_the_residual(kind, width, eps, disable):
    ops = check(kind(width, norm(width, eps)), width, rows=[1], disable=disable).report.ops
    assert ops["vk.rms_norm"] == 1 and "aten.add.Tensor" not in ops
