from functools import partial

import pytest
import torch
from torch import linalg
from torch.export import Dim

import vkcore
from vkcore.testing import assert_matches_eager, assert_same, module_of

check = partial(assert_matches_eager, elementwise=True, tolerance=2e-4, atol=2e-4)
slow = partial(pytest.param, marks=pytest.mark.slow)


def well_conditioned(*shape):
    """Its singular values lie between 0.7 and 1.4, and no row stands out, so LU must pivot."""
    u, values, v = linalg.svd(torch.randn(shape), full_matrices=False)
    return u * (0.7 + 0.7 * torch.rand_like(values)).unsqueeze(-2) @ v


@pytest.mark.parametrize("size", [slow(1), 3, slow(37), 64])
def test_inverses_solutions_and_determinants(size):
    def function(a, b):
        factors = linalg.lu_factor(a)
        return (
            (linalg.inv(a), linalg.inv(a.mT[1:]), linalg.det(a), *linalg.slogdet(a)),
            (linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.solve(a, b.mT, left=False)),
            (*factors, linalg.lu_solve(*factors, b, adjoint=True)),
        )

    check(function, (well_conditioned(3, size, size), torch.randn(size, 70)))


@pytest.mark.parametrize("size", [slow(1), 3, slow(64)])
def test_cholesky_and_triangles(size):
    def function(a, b):
        lower, upper = linalg.cholesky(a), linalg.cholesky(a, upper=True)
        return (
            (lower, upper, torch.cholesky_inverse(lower), torch.cholesky_solve(b, upper, upper=True)),
            linalg.solve_triangular(a, b, upper=True, unitriangular=True),
            linalg.solve_triangular(a, b.mT, upper=False, left=False),
        )

    root = well_conditioned(2, 1, size, size)
    check(function, (root @ root.mT, torch.randn(3, size, 5)))


@pytest.mark.parametrize("shape", [(4, 3), (3, 4), slow((1, 5)), slow((64, 33)), slow((17, 64))], ids=str)
def test_matrices_that_are_not_square(shape):
    def function(a):
        packed, tau = torch.geqrf(a)
        products = torch.ormqr(packed, tau, a, transpose=True), torch.ormqr(packed, tau, a.mT, left=False)
        return *linalg.qr(a), *linalg.qr(a, "complete"), packed, tau, *products, *linalg.lu(a)

    check(function, (well_conditioned(2, *shape),))


@pytest.mark.parametrize("shape", [(3, 4), slow((1, 1)), slow((31, 7)), slow((32, 32))], ids=str)
def test_singular_values_at_any_scale_and_rank(shape):
    def function(a, scales):
        scaled = a * scales
        return linalg.svdvals(scaled) / scales[..., 0], linalg.pinv(scaled, rtol=1e-4) * scales, linalg.norm(a[0], 2)

    a = well_conditioned(5, *shape)
    a[3], a[4] = a[3, :1].clone(), 0
    check(function, (a, torch.tensor([1, 1e-25, 1e25, 1, 1]).view(5, 1, 1)))


@pytest.mark.parametrize("size", [slow(1), 3, slow(32)])
def test_eigenvalues_of_either_triangle(size):
    check(lambda a: (linalg.eigvalsh(a), linalg.eigvalsh(a + 9 * torch.eye(size), "U")), (torch.randn(4, size, size),))


def test_a_dynamic_batch():
    batches = [(well_conditioned(count, 4, 4),) for count in (3, 1, 0, 1000)]
    check(lambda a: linalg.inv(a), batches[0], more_args=batches[1:], dynamic_shapes=({0: Dim("batch", min=0)},))


@pytest.mark.parametrize(
    ("function", "quiet", "message"),
    [(linalg.inv, linalg.inv_ex, "singular.* 3 "), (linalg.cholesky, linalg.cholesky_ex, "positive definite.* 3")],
)
def test_a_bad_matrix_is_an_error_or_a_code_and_the_next_call_works(function, quiet, message):
    good = torch.eye(4).repeat(2, 1, 1)
    bad = good.clone()
    bad[1, 2, 2] = 0
    with vkcore.load(vkcore.compile(module_of(lambda a: function(a)), (good,), fallback=False)) as model:
        with pytest.raises(vkcore.VkcoreError, match=message):
            model(bad)
        assert_same(model(good), good)
    check(lambda a: quiet(a).info, (bad,))


def test_a_pivot_out_of_range_is_an_error():
    lu, pivots = linalg.lu_factor(well_conditioned(3, 3))
    program = vkcore.compile(module_of(lambda *args: linalg.lu_solve(*args)), (lu, pivots, lu + 1), fallback=False)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="pivot 4"):
        model(lu, torch.full_like(pivots, 4), lu)


def test_what_the_kernels_do_not_take_is_left_to_pytorch():
    def function(large, wide, double):
        return linalg.inv(large), linalg.svdvals(wide), linalg.inv(double)

    args = well_conditioned(65, 65), torch.randn(2, 33), well_conditioned(3, 3).double()
    left = check(function, args, fallback=True).report.cpu_ops
    assert {"aten.linalg_inv_ex.default", "aten._linalg_svd.default"} <= set(left)
