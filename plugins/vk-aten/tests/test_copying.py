import pytest
import torch

from vkcore.testing import assert_matches_eager


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_pieces_are_joined_whether_or_not_they_are_whole_vectors(dtype):
    def function(x, y):
        pairs = [(x, y), (x[..., 8:], y), (x[..., 1:9], y), (x[..., ::2], y), (x, y[..., :6]), (x, y.float())]
        along_others = [torch.cat([x[..., :8], y], 1), torch.cat([y[:1, :1].expand(2, 3, 8), y], 0)]
        return [*(torch.cat(pair, -1) for pair in pairs), *along_others, torch.cat([x.mT, y.mT], 1)]

    assert_matches_eager(function, (torch.randn(2, 3, 24).to(dtype), torch.randn(2, 3, 8).to(dtype)), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_strided_rows_are_copied_whether_or_not_they_are_whole_vectors(dtype):
    def function(x):
        views = x.transpose(0, 1), x[..., 8:], x[..., 2:10], x[..., :6], x[..., ::3], x[:, :1].expand(2, 5, 24)
        return [view.flatten() for view in views]

    assert_matches_eager(function, (torch.randn(2, 3, 24).to(dtype),), tolerance=0)
