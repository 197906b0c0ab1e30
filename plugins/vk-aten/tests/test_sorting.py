import functools
import math

import torch

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def with_specials(*shape):
    x = torch.randn(shape).mul(3).round()  # Rounding makes many elements equal.
    x[0, 1], x[1, 2], x[2, 0], x[3], x[0, -1] = math.nan, math.inf, -math.inf, -math.inf, math.nan
    return x


def test_scans_sorts_and_searches_at_every_length():
    def function(x, n):
        ordered = x.sort(dim=0, stable=True)
        return (
            (n.cumsum(1), (n.t() % 3 + 1).cumprod(0), n.float().cumsum(1), n.float().sin().logcumsumexp(1)),
            (ordered, n.sort(dim=1, descending=True, stable=True), x.topk(2, dim=0).values),
            torch.searchsorted(n[0].sort().values, n, right=True),
        )

    def inputs(length):
        return with_specials(length, 3), torch.randint(-(2**40), 2**40, (2, length)) // 2**34

    length = torch.export.Dim("length", min=4, max=10_000)
    others = map(inputs, (65, 1024, 4099))
    assert_matches_elementwise(function, inputs(7), more_args=others, dynamic_shapes=({0: length}, {1: length}))


def test_top_k_of_a_vocabulary():
    assert_matches_elementwise(
        lambda x: (x.topk(50), x.topk(700, largest=False)), (torch.randperm(30_011).float()[None],)
    )
