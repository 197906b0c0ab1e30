import functools

import pytest
import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64], ids=str)
def test_views_and_copies(dtype):
    def function(x):
        y = x.transpose(0, 2)
        return (
            (y.reshape(-1, 2), y[-9:99:2, 1], y.diagonal(-1, 2, 0), y.unfold(0, 3, 2), y[3:1], y.split([2, 5]), x),
            (x[1].view(torch.uint8), y.view(torch.int16 if dtype == torch.float16 else torch.int64)),
            (y.repeat(2, 1, 2, 1), y.flip(0, -1), torch.cat([y, x.new_empty(0), y[:, :1], y[:, :0], y > 0], -2)),
            (F.pad(y, (2, -1, 0, 3), value=7), F.pad(y, (1, 1, 2, 0), "reflect"), F.pad(y, (3, -1), "replicate")),
            (y.slice_scatter(y[:3] * 2, 0, 1, None, 2), y.select_scatter(y[0], 0, -1), x.view(1, 2, 1, 3, 1, 7, 1, 1)),
        )

    assert_matches_elementwise(function, ((torch.randn(2, 3, 7) * (1e17 if dtype == torch.int64 else 9)).to(dtype),))
