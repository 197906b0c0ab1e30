"""Views, copies, and reads and writes at indices."""

import pytest
import torch
import torch.nn.functional as F

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of


def loaded(function, *args):
    module = function if isinstance(function, torch.nn.Module) else module_of(function)
    return vkcore.load(vkcore.compile(module, args, fallback=False))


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

    assert_matches_eager(function, ((torch.randn(2, 3, 7) * (1e17 if dtype == torch.int64 else 9)).to(dtype),))


def test_reads():
    def function(x, i):
        j = i.int()[:, None]
        return (
            (x[i], x[:, i, j], x[i, :, j], x[i, j, i, :, j], x[i, j, i, j, i], x.index_select(3, i.abs())),
            (x.gather(1, i.abs().view(1, 3, 1, 1, 1).expand(2, 3, 2, 1, 1)), F.embedding(j.abs(), x[0, 0, 0].t())),
            F.embedding_bag(i.abs().repeat(2), x[0, 0, 0], torch.tensor([0, 0, 4]), mode="mean", padding_idx=2),
        )

    assert_matches_eager(function, (torch.randn(3, 4, 3, 5, 3), torch.tensor([2, -1, 0])))


@pytest.mark.parametrize("count", [1, 40, 70_000])
def test_duplicate_indices_resolve_as_in_eager(count):
    def function(x, i, values):
        spread = i[:, None].expand(-1, 2)
        return (
            (x.scatter(0, spread, values), x.index_add(0, i, values), x.long().scatter_add(0, spread, values.long())),
            [x.scatter_reduce(0, spread, values, how, include_self=how == "mean") for how in ("amax", "mean")],
        )

    index = (torch.randint(0, 100, (count,)) // 97) * 3  # most of them alike
    assert_matches_eager(function, (torch.randn(5, 2), index, torch.randn(count, 2) * 5 + 1))


def test_sums_of_duplicates_are_the_same_on_every_run():
    args = torch.zeros(3), torch.randint(0, 3, (5000,)), torch.randn(5000)
    with loaded(lambda x, i, values: x.index_add(0, i, values), *args) as model:
        first = model(*args)
        assert all(torch.equal(model(*args), first) for _ in range(3))


def test_writes_under_a_mask():
    def function(x, mask, source):
        filled = x.clone()
        filled[x > 0] = -1
        return filled, x.index_put((mask[:2],), source[:3], accumulate=True), x.masked_scatter(mask, source)

    assert_matches_eager(function, (torch.randn(2, 3), torch.tensor([True, False, True]), torch.randn(9)))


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


def test_tensors_made_from_dynamic_sizes():
    def function(x):
        n = x.shape[0]
        return torch.arange(n, -3, -2), torch.arange(0.5, n, 0.1), torch.full((n, 2), n), x * n, x.new_ones(n).bool()

    size = torch.export.Dim("size", max=900)
    assert_matches_eager(function, (torch.randn(4),), more_args=[(torch.randn(777),)], dynamic_shapes=({0: size},))


def test_a_new_integer_needs_no_new_recording():
    def function(x, start):
        return torch.arange(start, start + 3) * 2, x * start, torch.full((2,), start), x.long() < start

    x = torch.randn(3) * 9
    program = vkcore.compile(module_of(function), (x, 4), dynamic_shapes=(None, torch.export.Dim.DYNAMIC))
    with vkcore.load(program, check=False) as model:
        recordings = []
        for start in (4, 5, 6, 7, 2**40 + 1):
            assert_same(model(x, start), function(x, start))
            recordings.append(model.stats["recordings"])
    assert recordings[-1] == recordings[1] and not program.report.cpu_ops
