"""The rest of linear algebra, in terms of the kernels' ops. This imports torch, so it loads only while tracing.

Each function is named after its ATen op. A matrix that it gives lies by columns, as eager's does, since the model may
go on to take a view that only those strides allow.
"""

from typing import Any

import torch
from torch import Tensor, linalg

from vk_linalg.shapes import fits
from vkcore.plugin import tuning


def _by_columns(x: Tensor) -> Tensor:
    return x.mT.contiguous().mT


def _identity(like: Tensor, cols: int | None = None) -> Tensor:
    """With the batch and the rows of `like`."""
    rows = like.shape[-2]
    eye = torch.eye(rows, rows if cols is None else cols, dtype=like.dtype, device=like.device)
    return eye.expand(*like.shape[:-2], *eye.shape)


def _unmoved(pivots: Tensor, count: int) -> Tensor:
    """The pivots that swap no rows."""
    return torch.arange(1, count + 1, dtype=pivots.dtype, device=pivots.device)


def _signed_diagonal(lu: Tensor, pivots: Tensor) -> Tensor:
    """Its product is the determinant, since each swap of rows changes the sign."""
    diagonal = lu.diagonal(0, -2, -1)
    return torch.where(pivots == _unmoved(pivots, lu.shape[-1]), diagonal, -diagonal)


def _linalg_det(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = linalg.lu_factor_ex(a)
    return _signed_diagonal(lu, pivots).prod(-1), lu, pivots


def _linalg_slogdet(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = linalg.lu_factor_ex(a)
    diagonal = _signed_diagonal(lu, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), lu, pivots


def linalg_inv_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    return linalg.lu_solve(lu, pivots, _identity(a)), info


def _linalg_solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, info = linalg.lu_factor_ex(a, check_errors=check_errors)
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x = linalg.lu_solve(lu, pivots, b.unsqueeze(-1) if is_vector else b, left=left)
    return x.squeeze(-1) if is_vector else x, lu, pivots, info


def lu_unpack(lu: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> tuple[Tensor, ...]:
    rows, steps = lu.shape[-2], min(lu.shape[-2:])
    permutation, lower, upper = (lu.new_empty(0) for _ in range(3))
    if unpack_pivots:
        # With L and U both the identity, solving with the adjoint only swaps rows.
        pivots = torch.cat([pivots, _unmoved(pivots, rows)[steps:].expand(*pivots.shape[:-1], rows - steps)], -1)
        permutation = linalg.lu_solve(_identity(lu), pivots, _identity(lu), adjoint=True).contiguous()
    if unpack_data:
        lower = (lu[..., :steps].tril(-1) + _identity(lu, steps)).contiguous()
        upper = lu[..., :steps, :].triu().contiguous()
    return permutation, lower, upper


def linalg_lu(a: Tensor, *, pivot: bool = True) -> Any:
    return lu_unpack(*linalg.lu_factor_ex(a)[:2]) if pivot else NotImplemented


def triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = linalg.solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return _by_columns(x), _by_columns(a.expand(*x.shape[:-2], *a.shape[-2:]).clone())


def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky_ex(a, upper=upper, check_errors=True).L


def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _by_columns(linalg.solve_triangular(lower.mT, linalg.solve_triangular(lower, b, upper=False), upper=True))


def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    # Eager refuses a zero on the diagonal. The LU of a diagonal matrix fails in just that case, and swaps no rows.
    _, pivots, _ = linalg.lu_factor_ex(torch.diag_embed(factor.diagonal(0, -2, -1)), check_errors=True)
    return cholesky_solve(linalg.lu_solve(_identity(factor), pivots, _identity(factor)), factor, upper)


def linalg_householder_product(vectors: Tensor, tau: Tensor) -> Tensor:
    return _q(vectors, tau, vectors.shape[-1])


def _q(vectors: Tensor, tau: Tensor, cols: int) -> Tensor:
    return _by_columns(torch.ormqr(vectors[..., : tau.shape[-1]], tau, _identity(vectors, cols)))


def linalg_qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    packed, tau = torch.geqrf(a)
    size = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    return a.new_empty(0) if mode == "r" else _q(packed, tau, size), _by_columns(packed[..., :size, :].triu())


def linalg_eigvalsh(a: Tensor, UPLO: str = "L") -> Any:
    if not fits(a.shape, tuning.LARGEST_JACOBI_MATRIX):
        return NotImplemented
    if not a.shape[-1]:
        return a.new_empty(a.shape[:-1])
    a = a if UPLO.upper() == "L" else a.mT
    a = a.tril() + a.tril(-1).mT
    # Gershgorin's discs bound the eigenvalues from below. Shifted up to zero, they are the singular values.
    diagonal = a.diagonal(0, -2, -1)
    shift = (a.abs().sum(-1) - diagonal.abs() - diagonal).amax(-1, keepdim=True).clamp(min=0)
    return linalg.svdvals(a + shift.unsqueeze(-1) * _identity(a)).flip(-1) - shift


@torch.library.custom_op("vk_linalg::pinv", mutates_args=())
def _pinv(a: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    """`linalg.pinv` with float32 tolerances, where PyTorch's own op holds them as float64."""
    return linalg.pinv(a, atol=atol, rtol=rtol).contiguous()


_pinv.register_fake(lambda a, atol, rtol: a.new_empty(a.mT.shape))


def linalg_pinv(a: Tensor, *, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False) -> Any:
    if not fits(a.shape, tuning.LARGEST_JACOBI_MATRIX):
        return NotImplemented
    atol = a.new_zeros(()) if atol is None else atol.float()
    rtol = torch.where(atol > 0, 0.0, torch.finfo(a.dtype).eps * max(a.shape[-2:])) if rtol is None else rtol.float()
    return _pinv(a.tril() + a.tril(-1).mT if hermitian else a, atol, rtol)
