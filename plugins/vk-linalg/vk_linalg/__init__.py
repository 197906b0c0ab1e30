"""Linear algebra on batches of small matrices."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from vk_linalg import factoring, solving
from vk_linalg.shapes import fits
from vkcore.plugin import Decomposition, OpImpl, OpSchema, Pass, ResizeFn, hookimpl

VKCORE_API = 1
# Each op that is decomposed, with the position of the argument that holds its matrices.
_DECOMPOSED = {
    "_linalg_det.default": 0,
    "_linalg_slogdet.default": 0,
    "_linalg_solve_ex.default": 0,
    "cholesky.default": 0,
    "cholesky_inverse.default": 0,
    "cholesky_solve.default": 1,
    "linalg_eigvalsh.default": 0,
    "linalg_householder_product.default": 0,
    "linalg_inv_ex.default": 0,
    "linalg_lu.default": 0,
    "linalg_pinv.atol_rtol_tensor": 0,
    "linalg_qr.default": 0,
    "lu_unpack.default": 0,
    "triangular_solve.default": 1,
}


def _decompose(op: str, *args: Any, **kwargs: Any) -> Any:
    """An op that the kernels would not take is kept whole, for PyTorch."""
    import torch

    from vk_linalg import decompositions

    matrices = args[_DECOMPOSED[op]]
    if matrices.dtype != torch.float32 or not fits(matrices.shape):
        return NotImplemented
    return getattr(decompositions, op.partition(".")[0])(*args, **kwargs)


# The records are made only once, because the compiler uses them as the key of a cache.
_RECORDS = tuple(Decomposition(f"aten.{op}", partial(_decompose, op)) for op in _DECOMPOSED)


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    yield from _RECORDS


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("values-only", factoring.drop_singular_vectors)


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(factoring.PINV, ("a", "atol", "rtol"))
    yield from factoring.impls()
    yield from solving.impls()


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield from factoring.resizers()
    yield from solving.resizers()
