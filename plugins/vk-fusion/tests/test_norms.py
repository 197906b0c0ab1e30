import functools

import pytest
import torch
from torch.nn import functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

NORMS = {
    "power": lambda x, w: w * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype),
    "product": lambda x, w: x * torch.rsqrt(torch.mean(x * x, dim=2, keepdim=True) + 0.5) * w,
    "division": lambda x, w: x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * w,
    "built-in": lambda x, w: F.rms_norm(x, w.shape, w, 1e-3),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(("width", "dtype"), [(1031, torch.float32), (12, torch.float16)])
def test_rms_norms_are_fused(name, width, dtype):
    program = assert_matches_elementwise(
        NORMS[name], (torch.randn(2, 3, width).to(dtype), torch.randn(width).to(dtype))
    )
    assert program.report.ops["vk.rms_norm"] == 1 and "aten.mean.dim" not in program.report.ops


def test_a_norm_over_another_axis_is_left_alone_and_a_wider_weight_stays_outside():
    def model(x, w):
        return x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(), NORMS["power"](x, w)

    program = assert_matches_elementwise(model, (torch.randn(2, 4, 4), torch.randn(4, 1)))
    assert program.report.ops["vk.rms_norm"] == program.report.ops["aten.mean.dim"] == 1


@pytest.mark.parametrize("width", [1, 7, 260, 8192, 8197, 9000])
def test_a_norm_reads_part_of_each_row_and_applies_what_follows_it(width):
    def model(x, w, residual):
        return [residual + F.rms_norm(x[..., at : at + width], [width], w, 1e-3) * 0.25 for at in (1, 4)]

    program = assert_matches_elementwise(
        model, (torch.randn(2, 3, width + 8), torch.randn(width), torch.randn(3, width))
    )
    assert program.report.ops == {"vk.rms_norm": 2, "aten.slice.Tensor": 2}
