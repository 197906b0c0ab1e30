"""What must be settled while a graph is imported: storage layouts and control flow. It holds with no plugins too."""

import pytest
import torch
from torch._higher_order_ops.map import map as map_rows

import vkcore
from vkcore.testing import assert_matches_eager, module_of

with_and_without_plugins = pytest.mark.parametrize(
    "options", [{}, {"plugins": [], "fallback": True}], ids=["gpu", "cpu"]
)


@with_and_without_plugins
def test_as_strided_reads_the_storage_as_eager_lays_it_out(options):
    def function(x):
        return (
            x.t().as_strided((3, 2), (2, 5), 1),
            x[1:].as_strided((2, 2), (1, 3)),
            x[1].as_strided((3,), (7,), 0),
            (x.t() * 2).as_strided((5,), (2,)),
            x.t().contiguous().as_strided((5,), (2,)),
            x.t().as_strided_scatter(x[0, :3], (3,), (5,), 2),
            torch.ops.aten.resize(x[:2].t().contiguous(), [2, 5]),
            x[1:].as_strided((x.shape[0] - 1, 2), (6, 2)),
        )

    rows = torch.export.Dim("rows", min=4, max=9)
    more = [(torch.randn(9, 6),)]
    assert_matches_eager(function, (torch.randn(4, 6),), more_args=more, dynamic_shapes=({0: rows},), **options)


def test_as_strided_on_an_input_with_gaps():
    x = torch.randn(4, 6)[:, :3]
    with vkcore.load(vkcore.compile(module_of(lambda x: x.as_strided((3,), (7,))), (x,), fallback=False)) as model:
        assert torch.equal(model(x), x.diagonal())
    with pytest.raises(vkcore.VkcoreError, match="outside the elements of x"):
        vkcore.compile(module_of(lambda x: x.as_strided((5,), (1,))), (x,))


@with_and_without_plugins
def test_cond_ignores_the_faults_of_the_branch_not_taken(options):
    def function(x, i):
        is_valid = (i.max() < 4) & (i.min() > 0)
        return torch.cond(is_valid, lambda x, i: x[i] + (8 // i)[:, None], lambda x, i: x[:2].log(), (x, i))

    x = torch.randn(4, 3)
    assert_matches_eager(function, (x, torch.tensor([3, 1])), more_args=[(x, torch.tensor([7, 0]))], **options)


def test_cond_on_a_size_and_map():
    def function(x, y):
        picked = torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,))
        return picked, map_rows(lambda row, x: x * row.sum(), y, x)

    size, y = torch.export.Dim("size", max=9), torch.randn(3, 2)
    more = [(torch.randn(7), y)]
    assert_matches_eager(function, (torch.randn(3), y), more_args=more, dynamic_shapes=({0: size}, None))


def test_while_loop_is_refused():
    def function(x):
        return torch.while_loop(lambda x: x.sum() < 9, lambda x: (x + 1,), (x,))

    with pytest.raises(vkcore.VkcoreError, match="while_loop, which is not supported"):
        vkcore.compile(module_of(function), (torch.zeros(2),))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older exports drop the check themselves")
def test_checks_that_export_orders_by_tokens_still_run():
    x = torch.eye(3) + 1
    program = assert_matches_eager(lambda x: torch.linalg.inv(x) * 2, (x,), fallback=True)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="singular"):
        model(torch.zeros(3, 3))


def test_evenly_spaced_integers_round_as_in_eager():
    def spaced(start, end):
        return torch.linspace(start, end, 50, dtype=torch.int64), torch.linspace(4.3, -3, 50, dtype=torch.int64) + 1

    assert_matches_eager(spaced, (torch.tensor(4.3), torch.tensor(-3.0)), fallback=True)


def test_a_norm_drops_a_last_axis_of_size_one():
    assert_matches_eager(lambda x: (torch.linalg.vector_norm(x, dim=-1), torch.pdist(x)), (torch.randn(5, 1),))
