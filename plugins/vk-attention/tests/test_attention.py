import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vkcore
from vkcore.testing import assert_matches_eager, module_of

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
    program = assert_matches_eager(
        lambda q, k, v, mask: sdpa(q, k, v, mask, enable_gqa=True),
        inputs(5, 9),
        more_args=[inputs(1, 1), inputs(1, 129), inputs(1, 1200), inputs(67, 131)],
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}, {2: rows, 3: keys}),
        precision=precision,
    )
    assert program.report.ops == {"vk.mask_spans": 1, "vk.attention": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("queries", [1, 37])
def test_causal_unmasked_and_biased(dtype, queries):
    def model(q, k, v, bias):
        return sdpa(q, k, v, is_causal=True), sdpa(q, k, v, scale=0.7), sdpa(q, k, v, bias)

    bias = torch.randn(1, 2, queries, 45).to(dtype)
    bias[..., :3], bias[..., 20] = -torch.inf, torch.finfo(dtype).min
    assert_matches_eager(model, (*qkv(2, 2, 2, queries, 45, 32, dtype=dtype), bias))


@PRECISIONS
def test_scores_that_keep_growing_are_rescaled(precision):
    q, k, v = qkv(1, 1, 1, 20, 200, 16)
    k = k * 0.1 + torch.linspace(-6, 6, 200)[:, None]
    assert_matches_eager(sdpa_of, (q.abs().half().float(), k.half().float(), v), precision=precision)


def sdpa_of(q, k, v):
    return sdpa(q, k, v)


def test_a_row_of_lowest_biases_attends_to_every_key():
    bias = torch.zeros(3, 9)
    bias[0], bias[1, 4:] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
    assert_matches_eager(lambda q, k, v, bias: sdpa(q, k, v, bias), (*qkv(1, 2, 2, 3, 9, 8), bias))


def test_other_ranks_broadcasts_and_head_sizes():
    shapes = [
        [(5, 8), (7, 8), (7, 8), (5, 7)],
        [(3, 5, 8), (3, 7, 8), (3, 7, 12), (3, 1, 7)],
        [(2, 2, 3, 5, 4), (1, 2, 3, 7, 4), (2, 1, 1, 7, 4), (2, 1, 1, 5, 7)],
        [(2, 3, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8), (5, 1)],
        [(1, 1, 3, 300), (1, 1, 6, 300), (1, 1, 6, 300), (3, 6)],
        [(1, 2, 1, 256), (1, 2, 70, 256), (1, 2, 70, 256), (1, 70)],
    ]
    cases = [[torch.randn(shape) for shape in case] for case in shapes]
    assert_matches_eager(lambda cases: [sdpa(*case) for case in cases], (cases,))


@PRECISIONS
@pytest.mark.parametrize("queries", [1, 6])
def test_heads_that_are_a_transposed_slice_are_read_in_place(precision, queries):
    def model(q, packed):
        k, v = packed.transpose(1, 2).chunk(2, 1)
        return sdpa(q, k, v)

    assert_matches_eager(model, (torch.randn(1, 2, queries, 16), torch.randn(1, 11, 4, 16)), precision=precision)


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
    program = assert_matches_eager(model, (*qkv(2, 3, 3, 5, 7, 8), mask))
    assert program.report.ops["vk.attention"] == 2


def test_attention_spelled_out_over_no_keys_gives_zeros():
    keys = {2: torch.export.Dim("keys")}
    q, k, v = qkv(2, 3, 3, 5, 7, 8)
    program = assert_matches_eager(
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
    assert "vk.attention" not in assert_matches_eager(model, qkv(2, 3, 3, 8, 8, 8)).report.ops


def test_dropout_falls_back_with_its_reason():
    program = vkcore.compile(module_of(lambda q, k, v: sdpa(q, k, v, dropout_p=0.5)), qkv(1, 1, 1, 2, 2, 8))
    assert "dropout" in str(program.report)
