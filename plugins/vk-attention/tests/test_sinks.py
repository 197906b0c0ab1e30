import pytest
import torch
from torch import nn
from torch.export import Dim

from vkcore.testing import assert_matches_eager


def attend(q, k, v, mask, column, is_shifted=True):
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.transpose(2, 3) * 0.3
    scores = torch.cat([scores if mask is None else scores + mask, column], dim=-1)
    scores = scores - scores.max(dim=-1, keepdim=True).values if is_shifted else scores
    return scores.softmax(-1)[..., :-1] @ v


def column_of(sinks, q):
    return sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[-2], -1)


class Layer(nn.Module):
    def __init__(self, is_shifted=True):
        super().__init__()
        self.sinks, self.is_shifted = nn.Parameter(torch.tensor([0.0, 3.0, 6.0, -2.0, 200.0, -torch.inf])), is_shifted

    def forward(self, q, k, v, mask=None):
        return attend(q, k, v, mask, column_of(self.sinks, q), self.is_shifted)


def operands(queries, keys, batch=2):
    return torch.randn(batch, 6, queries, 16), torch.randn(batch, 2, keys, 16), torch.randn(batch, 2, keys, 16)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_sinks_join_the_softmax_in_every_kernel(precision, hidden):
    def inputs(queries, keys):
        mask = torch.zeros(2, 1, queries, keys).masked_fill(torch.rand(2, 1, queries, keys) < 0.3, hidden)
        mask[1, 0, 0] = hidden  # This query's weight all goes to the sink.
        return (*operands(queries, keys), mask)

    layer, rows, keys = Layer(), Dim("rows", max=100), Dim("keys", max=700)
    layer.sinks.data[-1] = -30
    program = assert_matches_eager(
        layer,
        inputs(5, 9),
        more_args=[inputs(1, 3), inputs(1, 700), inputs(35, 70)],
        dynamic_shapes=({2: rows}, {2: keys}, {2: keys}, {2: rows, 3: keys}),
        precision=precision,
    )
    assert program.report.ops["vk.attention"] == 1


@pytest.mark.parametrize(("batch", "queries"), [(1, 1), (2, 5)])
def test_sinks_with_no_mask_and_no_shift(batch, queries):
    program = assert_matches_eager(Layer(is_shifted=False), operands(queries, 7, batch))
    assert program.report.ops["vk.attention"] == 1


@pytest.mark.parametrize("shape", [(2, 6, 5, 1), (1, 1, 5, 1), (2, 1, 1, 1)])
def test_a_column_that_is_not_one_number_for_each_head_is_left_alone(shape):
    def model(q, k, v, column):
        return attend(q, k, v, None, column.expand(2, 6, 5, 1))

    assert "vk.attention" not in assert_matches_eager(model, (*operands(5, 7), torch.randn(shape))).report.ops


def test_sinks_with_a_cache():
    class Cached(Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("k", torch.zeros(2, 2, 20, 16))
            self.register_buffer("v", torch.zeros(2, 2, 20, 16))

        def forward(self, q, k, v, positions):
            mask = torch.where(torch.arange(20) <= positions[:, None], 0.0, -torch.inf)
            return super().forward(q, self.k.index_copy_(2, positions, k), self.v.index_copy_(2, positions, v), mask)

    steps = [(*operands(end - start, end - start), torch.arange(start, end)) for start, end in ((0, 5), (5, 6), (6, 9))]
    rows = Dim("rows", max=10)
    program = assert_matches_eager(
        Cached(), steps[0], more_args=steps[1:], dynamic_shapes=(*[{2: rows}] * 3, {0: rows})
    )
    assert program.report.ops["vk.cached_attention"] == 1
