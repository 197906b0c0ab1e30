import functools

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vkcore
from vkcore.testing import assert_matches_eager, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def qkv(batch, heads, kv_heads, queries, keys, dim, v_dim=None, dtype=torch.float32):
    shapes = (batch, heads, queries, dim), (batch, kv_heads, keys, dim), (batch, kv_heads, keys, v_dim or dim)
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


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
    assert_matches_elementwise(lambda cases: [sdpa(*case) for case in cases], (cases,))


def test_dropout_falls_back_with_its_reason():
    program = vkcore.compile(module_of(lambda q, k, v: sdpa(q, k, v, dropout_p=0.5)), qkv(1, 1, 1, 2, 2, 8))
    assert "dropout" in str(program.report)


def test_a_mask_with_one_entry_for_each_query_is_not_repeated_for_the_batch():
    def model(q, k, v, seen):
        mask = seen.expand(2, 3, 5, 7)
        return sdpa(sdpa(q, k, v, mask), k, v, mask)

    seen = torch.tensor([True, False, True, True, False])[:, None]
    program = assert_matches_eager(model, (torch.randn(2, 3, 5, 8), *torch.randn(2, 2, 3, 7, 8).clone(), seen))
    assert [node["mask"].shape for node in program.graph.find("vk.mask_spans")] == [(5, 7)]
