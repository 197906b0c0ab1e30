import functools

import pytest
import torch

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)


def loaded(function, *args):
    module = function if isinstance(function, torch.nn.Module) else module_of(function)
    return vkcore.load(vkcore.compile(module, args, fallback=False))


@pytest.mark.parametrize("count", [1, 40, 70_000])
def test_duplicate_indices_resolve_as_in_eager(count):
    def function(x, i, values):
        spread = i[:, None].expand(-1, 2)
        return (
            (x.scatter(0, spread, values), x.index_add(0, i, values), x.long().scatter_add(0, spread, values.long())),
            [x.scatter_reduce(0, spread, values, how, include_self=how == "mean") for how in ("amax", "mean")],
        )

    index = (torch.randint(0, 100, (count,)) // 97) * 3  # Most of the indices are the same.
    assert_matches_elementwise(function, (torch.randn(5, 2), index, torch.randn(count, 2) * 5 + 1))


def test_sums_of_duplicates_are_the_same_on_every_run():
    args = torch.zeros(3), torch.randint(0, 3, (5000,)), torch.randn(5000)
    with loaded(lambda x, i, values: x.index_add(0, i, values), *args) as model:
        first = model(*args)
        assert all(torch.equal(model(*args), first) for _ in range(3))


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(2, 4, 3))

    def forward(self, positions, values):
        self.rows.index_copy_(1, positions, values)
        self.rows[0, 0] += 1
        return self.rows * 2


def test_a_bad_index_leaves_a_buffer_as_it_was():
    eager, values = Cache(), torch.randn(2, 2, 3)
    with loaded(Cache(), torch.tensor([0, 1]), values) as model:
        assert_same(model(torch.tensor([2, 0]), values), eager(torch.tensor([2, 0]), values))
        with pytest.raises(vkcore.VkcoreError, match="index 4 is out of range"):
            model(torch.tensor([1, 4]), values)
        assert_same(model(torch.tensor([3, 2]), values), eager(torch.tensor([3, 2]), values))
