import functools

import torch

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def test_writes_under_a_mask():
    def function(x, mask, source):
        filled = x.clone()
        filled[x > 0] = -1
        return filled, x.index_put((mask[:2],), source[:3], accumulate=True), x.masked_scatter(mask, source)

    assert_matches_elementwise(function, (torch.randn(2, 3), torch.tensor([True, False, True]), torch.randn(9)))
