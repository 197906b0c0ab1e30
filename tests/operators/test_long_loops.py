"""Lavapipe 22 silently ends long loops. Work that cannot be split must be right, or be refused on that driver."""

import pytest
import torch
import torch.nn.functional as F

from vkcore import VkcoreError
from vkcore.runtime.vulkan.physical import choose_device
from vkcore.testing import assert_matches_eager


def attention():
    keys = torch.randn(1, 1, 70_000, 160)
    return lambda q, k: F.scaled_dot_product_attention(q, k, k[..., :4]), (keys[:, :, -2:].clone(), keys)


def norm():
    width = 9_000_001
    return lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt(), (torch.randn(1, width),)


@pytest.mark.parametrize("case", [attention, norm])
def test_a_long_loop_is_right_or_refused(case):
    try:
        assert_matches_eager(*case(), tolerance=1e-3)
    except VkcoreError as error:
        assert "this driver cannot loop over" in str(error) and choose_device(None).kind == "software"


def test_a_long_loop_that_every_driver_finishes_is_not_refused():
    q, k, v = (torch.randn(1, 1, count, 8) for count in (2, 20_000, 20_000))
    assert_matches_eager(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), (q, k, v))
