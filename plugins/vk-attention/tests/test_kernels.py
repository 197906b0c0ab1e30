import functools

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

from vkcore.runtime.vulkan.device import open_device
from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


def qkv(batch, heads, kv_heads, queries, keys, dim, v_dim=None, dtype=torch.float32):
    shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, v_dim or dim)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


@PRECISIONS
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 64), (8, 1, 16), (4, 2, 128), (3, 3, 10), (5, 1, 80)])
def test_grouped_heads_under_a_mask_at_every_length(precision, heads, kv_heads, dim):
    def inputs(queries, keys):
        mask = torch.rand(2, 1, queries, keys) > 0.3
        mask[0] = (torch.arange(keys) >= keys // 5) & (
            torch.arange(keys) <= keys - queries + torch.arange(queries)[:, None]
        )
        mask[1, 0, 0] &= queries == 1  # a query that sees nothing
        q, k, v = qkv(2, heads, kv_heads, queries, keys, dim)
        return 2 * q, k, v, mask

    rows, keys = Dim("rows", max=100), Dim("keys", max=1200)
    program = assert_matches_elementwise(
        lambda q, k, v, mask: sdpa(q, k, v, mask, enable_gqa=True),
        inputs(5, 9),
        more_args=[inputs(1, 1), inputs(1, 129), inputs(1, 1200), inputs(67, 131)],
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}, {2: rows, 3: keys}),
        precision=precision,
        # A result is an average of values near 1, so rounding those to float16 leaves an error that does not shrink.
        atol=5e-3 if precision == "fp16" else None,
    )
    assert program.report.ops == {"vk.mask_spans": 1, "vk.attention": 1}


@pytest.mark.parametrize("hidden", ["", "layout"])
@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (10, 3), (40, 40), (72, 24), (256, 136), (512, 512)])
def test_every_shape_of_work_on_matrix_units(dim, v_dim, hidden, monkeypatch):
    """Only a GPU whose matrices' layout is known has several shapes, and keeps the weights in registers."""
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", hidden)
    sizes = [(2, 35), *([(130, 125), (520, 125)] if open_device(None).physical.kind != "software" else [])]
    for heads, queries in sizes:
        keys = torch.arange(150 if heads == 2 else 290)
        ends = torch.arange(queries)[:, None] + len(keys) - 130
        window = (keys < ends) & (keys >= ends - len(keys) + 60)
        args = (*qkv(1, heads, 2, queries, len(keys), dim, v_dim), window)
        model = lambda q, k, v, mask: sdpa(3 * q, k, v, mask, enable_gqa=True)  # noqa: E731
        assert_matches_elementwise(model, args, precision="fp16", atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 37])
def test_causal_unmasked_and_biased(dtype, queries):
    def model(q, k, v, bias):
        return sdpa(q, k, v, is_causal=True), sdpa(q, k, v, scale=0.7), sdpa(q, k, v, bias)

    bias = torch.randn(1, 2, queries, 45).to(dtype)
    bias[..., :3], bias[..., 20] = -torch.inf, torch.finfo(dtype).min
    assert_matches_elementwise(model, (*qkv(2, 2, 2, queries, 45, 32, dtype=dtype), bias))


@PRECISIONS
def test_scores_that_keep_growing_are_rescaled(precision):
    q, k, v = qkv(1, 1, 1, 20, 200, 16)
    k = k * 0.1 + torch.linspace(-6, 6, 200)[:, None]
    assert_matches_elementwise(sdpa_of, (q.abs().half().float(), k.half().float(), v), precision=precision)


def sdpa_of(q, k, v):
    return sdpa(q, k, v)


def test_a_row_of_lowest_biases_attends_to_every_key():
    bias = torch.zeros(3, 9)
    bias[0], bias[1, 4:] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
    assert_matches_elementwise(lambda q, k, v, bias: sdpa(q, k, v, bias), (*qkv(1, 2, 2, 3, 9, 8), bias))


@PRECISIONS
@pytest.mark.parametrize("queries", [1, 6])
def test_heads_that_are_a_transposed_slice_are_read_in_place(precision, queries):
    def model(q, packed):
        k, v = packed.transpose(1, 2).chunk(2, 1)
        return sdpa(q, k, v)

    assert_matches_elementwise(model, (torch.randn(1, 2, queries, 16), torch.randn(1, 11, 4, 16)), precision=precision)


@pytest.mark.parametrize("hidden", ["", "layout"])
@pytest.mark.parametrize("scale", [0.25, -0.25])
def test_one_late_score_far_above_the_others(scale, hidden, monkeypatch):
    """Rescaling is put off until some score is far ahead, which here happens to one query at a time."""
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", hidden)
    q, k, v = (x.half().float() for x in qkv(1, 2, 2, 70, 400, 16))
    for query, key, gain in ((3, 150, 3), (41, 151, 40), (69, 290, 8), (20, 399, 16)):
        k[0, 0, key] = (q[0, 0, query] * gain * 4 * scale).half()
    assert_matches_elementwise(lambda q, k, v: sdpa(q, k, v, scale=scale), (q, k, v), precision="fp16", atol=5e-3)


@pytest.mark.parametrize(("dim", "v_dim"), [(36, 130), (512, 512)])
def test_wide_heads_in_float32(dim, v_dim):
    assert_matches_elementwise(sdpa_of, qkv(1, 2, 2, 19, 70, dim, v_dim))
