import functools

import pytest
import torch

from vkcore.testing import assert_fires, assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def qkv(batch, heads, kv_heads, queries, keys, dim, v_dim=None, dtype=torch.float32):
    shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, v_dim or dim)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


@pytest.mark.parametrize(
    "adjust",
    [lambda s: s, lambda s: s * 0.3, lambda s: s / 4.0, lambda s: (s * 0.9 / 5.0).tanh() * 5.0],
    ids=["plain", "multiplied", "divided", "capped"],
)
def test_attention_spelled_out_is_fused(adjust):
    def model(q, k, v, mask):
        scores = adjust(q @ k.transpose(2, 3))
        return (scores + mask).softmax(-1) @ v, adjust(v @ k.transpose(2, 3)).softmax(3) @ v

    mask = torch.full((5, 7), -torch.inf).triu(0)  # the first query sees nothing, and gives NaN
    program = assert_matches_elementwise(model, (*qkv(2, 3, 3, 5, 7, 8), mask))
    assert program.report.ops["vk.attention"] == 2


def test_attention_spelled_out_over_no_keys_gives_zeros():
    keys = {2: torch.export.Dim("keys")}
    q, k, v = qkv(2, 3, 3, 5, 7, 8)
    program = assert_matches_elementwise(
        lambda q, k, v: (q @ k.transpose(2, 3)).softmax(-1) @ v,
        (q, k, v),
        more_args=[(q, k[:, :, :0], v[:, :, :0])],
        dynamic_shapes=(None, keys, keys),
    )
    assert program.report.ops == {"vk.attention": 1}


@pytest.mark.parametrize(
    "model",
    [
        lambda q, k, v: (q @ k.transpose(2, 3)).softmax(-2) @ v,
        lambda q, k, v: (q @ k).softmax(-1) @ v,
        lambda q, k, v: ((q @ k.transpose(2, 3) * 0.5 / 5.0).tanh() * 6.0).softmax(-1) @ v,
    ],
)
def test_lookalikes_are_left_alone(model):
    assert "vk.attention" not in assert_matches_elementwise(model, qkv(2, 3, 3, 8, 8, 8)).report.ops


def test_a_mask_that_is_added_before_the_division():
    def model(q, k, v, mask):
        return ((q @ k.transpose(-1, -2) + mask) / 4).softmax(-1) @ v

    mask = 3 * torch.randn(1, 1, 7, 7)
    mask[..., 5:] = torch.finfo(torch.float32).min
    assert_fires("vk-attention", model, (*(torch.randn(2, 3, 7, 16) for _ in "qkv"), mask), times=1)


@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_factor_on_the_query_joins_the_scale(is_read_again):
    def model(x, k, v):
        q = (x * 0.25).view(2, 5, 3, 8).transpose(1, 2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.7), q if is_read_again else x

    program = assert_matches_elementwise(model, (torch.randn(2, 5, 24), *qkv(2, 3, 3, 5, 7, 8)[1:]))
    assert ("aten.mul.Tensor" in program.report.ops) == is_read_again
