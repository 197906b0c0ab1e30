import pytest
import torch
from torch import nn

from vkcore.testing import assert_matches_eager, isolated_registry

CONVOLUTION = "aten.convolution.default"


def batch_norm(channels, **options):
    layer = nn.BatchNorm2d(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean):
        tensor.data.normal_()
    layer.running_var.uniform_(0.1, 2)
    return layer.eval()


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.convolution, self.norm, self.function = nn.Conv2d(4, 4, 1), batch_norm(4), function
        self.scale = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return self.function(self, self.convolution(x))


def compiled(model, dtype=torch.float32, **options):
    with isolated_registry("vk-conv"):
        return assert_matches_eager(model.to(dtype), [torch.randn(2, 4, 4, 4).to(dtype)], **options).report


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batch_norm_is_folded(dtype):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, groups=2, bias=False),
        batch_norm(8),
        nn.ConvTranspose2d(8, 6, 2, groups=2),
        batch_norm(6, affine=False),
    )
    report = compiled(model, dtype)
    assert report.rewrites["vk-conv"] == 2 and set(report.ops) == {CONVOLUTION}


def test_scales_and_shifts_are_folded():
    report = compiled(Then(lambda self, y: self.norm((self.scale * y - 2) / self.scale.exp()) + self.scale))
    assert set(report.ops) == {CONVOLUTION}


@pytest.mark.parametrize(
    "function",
    [
        lambda self, y: (self.norm(y), y),
        lambda self, y: y * self.scale.flatten(),
        lambda self, y: self.scale - y,
        lambda self, y: self.scale / y.abs().clamp(min=1),
        lambda self, y: y * y,
        lambda self, y: y / 0,
        lambda self, y: y.add(self.scale, alpha=3),
        lambda self, y: y.half().float() * 2,
    ],
)
def test_other_arithmetic_is_left_alone(function):
    assert "vk-conv" not in compiled(Then(function), fallback=True, tolerance=1e-3).rewrites


@pytest.mark.parametrize("factor", [1e7, 1e-7])
def test_weights_are_not_scaled_out_of_the_range_of_halves(factor):
    assert "vk-conv" not in compiled(Then(lambda self, y: y * factor), fallback=True, precision="fp16").rewrites
