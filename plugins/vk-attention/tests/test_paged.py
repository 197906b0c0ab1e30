import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vkcore
from vkcore.testing import assert_matches_eager

HEADS, KV_HEADS, PAGES = 6, 2, 150


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(torch.nn.Module):
    def __init__(self, dim, page, window, normed=False, is_shared=False):
        super().__init__()
        self.window, self.is_shared = window, is_shared
        self.q_norm, self.k_norm = (torch.nn.RMSNorm(dim, 1e-5) if normed else torch.nn.Identity() for _ in "qk")
        self.register_buffer("keys", torch.randn(PAGES, KV_HEADS, page, dim))
        self.register_buffer("values", torch.randn(PAGES, KV_HEADS, page, dim))
        self.register_buffer("rates", torch.rand(dim))

    def forward(self, packed, positions, pages, offsets, tables):
        q, k, v = packed.split([HEADS, KV_HEADS, KV_HEADS], 2)
        q, k, v = (x.transpose(1, 2) for x in (self.q_norm(q), self.k_norm(k), v))
        angles = (positions[..., None] * self.rates)[:, None]
        q, k = (rotate(x, angles.cos(), angles.sin()) for x in (q, k))
        self.keys[pages, :, offsets] = k.transpose(1, 2)
        self.values[pages, :, offsets] = v.transpose(1, 2)
        k, v = (pool[tables].transpose(1, 2).flatten(2, 3) for pool in (self.keys, self.values))
        distance = positions[:, None, :, None] - torch.arange(k.shape[2])
        mask = (distance >= 0) & (distance < self.window)
        y = sdpa(q, k, v, mask, enable_gqa=True)
        return sdpa(y, k, v, mask, enable_gqa=True) if self.is_shared else y


def step(starts, count, dim, page, width):
    tables = torch.randperm(PAGES)[: len(starts) * width].view(-1, width).int()
    positions = torch.tensor(starts)[:, None] + torch.arange(count)
    packed = torch.randn(len(starts), count, HEADS + 2 * KV_HEADS, dim)
    return packed, positions, tables.gather(1, positions // page).long(), positions % page, tables


def compare(layer, first, *others, **options):
    batch = Dim("batch", max=8)
    rows = {0: batch, 1: Dim("rows", max=200)}
    shapes = rows, rows, rows, rows, {0: batch, 1: Dim("width", max=64)}
    return assert_matches_eager(layer, first, more_args=others, dynamic_shapes=shapes, elementwise=True, **options)


@pytest.mark.parametrize(
    ("dim", "page", "window", "normed", "precision"),
    [(64, 32, 10**6, True, "fp16"), (16, 7, 140, False, "fp32"), (12, 16, 5, False, "fp16")],
)
def test_sequences_of_different_lengths_share_a_pool(dim, page, window, normed, precision):
    width = -(-300 // page)
    cases = [([3, 290], 3), ([0], 1), ([299], 1), ([0, page, 299], 1), ([page - 1], 137), ([0, 130, 7], 70)]
    calls = [step(starts, count, dim, page, width) for starts, count in cases] + [step([page - 1], 1, dim, page, 1)]
    program = compare(Layer(dim, page, window, normed), *calls, precision=precision)
    (node,) = program.graph.find("vk.paged_attention")
    assert node["cos"] and bool(node["gains"]) == normed and not program.graph.find("aten.index.Tensor")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_layers_that_share_a_cache_gather_nothing(precision):
    calls = [step(starts, count, 16, 8, 9) for starts, count in [([3, 60], 3), ([71], 1), ([0, 9], 1), ([2], 70)]]
    program = compare(Layer(16, 8, 30, is_shared=True), *calls, precision=precision)
    assert len(program.graph.find("vk.paged_attention/read")) == 2 and not program.graph.find("aten.index.Tensor")


def test_a_sequence_reads_what_another_writes_in_the_same_step():
    packed, positions, pages, offsets, tables = step([3, 20], 1, 16, 8, 4)
    tables[1, 0] = tables[0, 0]
    alone = [x[1:].clone() for x in (packed, positions, pages, offsets, tables)]
    alone[4][0, 0] = alone[4][0, 2]  # The new row is then seen at two positions.
    calls = step([0, 9], 3, 16, 8, 4), (packed, positions, pages, offsets, tables), tuple(alone)
    program = compare(Layer(16, 8, 100), *calls)
    assert program.graph.find("vk.paged_attention")


@pytest.mark.parametrize(("argument", "index"), [(2, PAGES), (3, 8), (4, -PAGES - 1)])
def test_an_index_out_of_range_is_an_error_and_nothing_is_written(argument, index):
    layer, call = Layer(16, 8, 100), step([3, 20], 2, 16, 8, 4)
    with vkcore.load(vkcore.compile(layer, call)) as model:
        call[argument][1, 1] = index
        with pytest.raises(vkcore.VkcoreError, match=f"index {index} is out of range"):
            model(*call)
        assert (model.read_buffer("keys") == layer.keys.numpy()).all()
