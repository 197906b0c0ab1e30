import functools

import pytest
import torch
import torch.nn.functional as F

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def loaded(function, *args):
    module = function if isinstance(function, torch.nn.Module) else module_of(function)
    return vkcore.load(vkcore.compile(module, args, fallback=False))


def test_reads():
    def function(x, i):
        j = i.int()[:, None]
        return (
            (x[i], x[:, i, j], x[i, :, j], x[i, j, i, :, j], x[i, j, i, j, i], x.index_select(3, i.abs())),
            (x.gather(1, i.abs().view(1, 3, 1, 1, 1).expand(2, 3, 2, 1, 1)), F.embedding(j.abs(), x[0, 0, 0].t())),
            F.embedding_bag(i.abs().repeat(2), x[0, 0, 0], torch.tensor([0, 0, 4]), mode="mean", padding_idx=2),
        )

    assert_matches_elementwise(function, (torch.randn(3, 4, 3, 5, 3), torch.tensor([2, -1, 0])))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x[i], -5),
        (lambda x, i: x[i], 2**32),
        (lambda x, i: x.scatter(0, i[None], 1.0), 4),
    ],
)
def test_an_index_out_of_range_is_an_error(function, bad):
    x, good = torch.randn(4, 3), torch.tensor([3, 0])
    with loaded(function, x, good) as model:
        with pytest.raises(vkcore.VkcoreError, match=f"index {bad} is out of range"):
            model(x, torch.tensor([1, bad]))
        assert_same(model(x, good), function(x, good))
