"""The kernels that apply a factorization, a thread for each column of the right-hand side.

An op that works from the right, such as solving x a = b, is the same op from the left on the transposes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vk_linalg.shapes import Shape, refuse_large, split, transposed
from vkcore.plugin import Call, OpImpl, ResizeFn, Shader, Tensor, walk

TRIANGULAR, LU_SOLVE, REFLECT = (f"aten.{op}.default" for op in ("linalg_solve_triangular", "linalg_lu_solve", "ormqr"))
_SUBSTITUTE, _SWAP_ROWS, _REFLECT = (Shader(__file__, name) for name in ("substitute", "swap_rows", "reflect"))
_BAD_PIVOT = "the pivot {} is not a row of the matrix, counted from 1. Pass the pivots that lu_factor gave"


def _result_shape(a: Tensor, b: Tensor, left: bool, is_square: bool = True) -> Shape:
    batch, size, _ = split(a, is_square)
    if b.rank < 2 or b.shape[-2 if left else -1] != size:
        raise ValueError(f"matrices of shape {list(a.shape)} do not apply to {list(b.shape)}")
    return (*np.broadcast_shapes(batch, b.shape[:-2]), *b.shape[-2:])


def _lu_solve_shape(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Shape:
    if pivots.shape != lu.shape[:-1] or pivots.dtype != "int32":
        raise ValueError(f"the pivots of {list(lu.shape)} must be int32 of shape {list(lu.shape[:-1])}")
    return _result_shape(lu, b, left)


def _reflect_shape(a: Tensor, tau: Tensor, b: Tensor, left: bool, transpose: bool) -> Shape:
    shape = _result_shape(a, b, left, is_square=False)
    if not tau.rank or tau.shape[:-1] != a.shape[:-2] or tau.shape[-1] > min(a.shape[-2:]):
        raise ValueError(f"{list(tau.shape)} are not the weights of reflections of shape {list(a.shape)}")
    return shape


def _columns(call: Call, b: Tensor, left: bool) -> Tensor:
    """A copy of the right-hand side for the shaders to work in."""
    b = transposed(b.broadcast_to(call.shapes[0]), not left)
    return call.copy(b, call.empty(b.shape, "float32"))


def _result(call: Call, x: Tensor, left: bool) -> Tensor:
    return transposed(call.dense(x, call.dtypes[0]), not left)


def _apply(call: Call, shader: Shader, x: Tensor, a: Tensor, steps: Tensor | None = None, **constants: Any) -> None:
    """Changes `x` in place. `steps` has a number for each step; without it, there is a step for each row."""
    *batch, size, width = x.shape
    if not x.numel or (steps and not steps.numel):
        return
    a = (a if a.dtype == "float32" else call.dense(a, "float32")).broadcast_to((*batch, *a.shape[-2:]))
    sizes = {"count": x.numel // size, "size": size, "width": width, "steps": steps.shape[-1] if steps else size}
    call.dispatch(
        shader,
        threads=sizes["count"],
        workgroup=64,
        reads={"a": a, "list": steps and call.dense(steps.broadcast_to((*batch, steps.shape[-1])))},
        writes={"x": x},
        params=sizes | {"row_step": a.strides[-2], "col_step": a.strides[-1]},
        constants=constants,
        flops=8 * x.numel * size,
        parts=[walk([a.strided(batch, a.strides[:-2])])],
        fault=_BAD_PIVOT if shader is _SWAP_ROWS else "",
    )


def _solve_triangular(call: Call, a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    x, is_upper = _columns(call, b, left), bool(upper) == bool(left)
    _apply(call, _SUBSTITUTE, x, transposed(a, not left), BACKWARDS=is_upper, UNIT_DIAGONAL=bool(unitriangular))
    return _result(call, x, left)


def _lu_solve(call: Call, lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    """Undoes P, L and U in turn, or for the transpose, their transposes in the opposite order."""
    x, is_transposed = _columns(call, b, left), bool(adjoint) == bool(left)
    lu = transposed(lu, is_transposed)
    if not is_transposed:
        _apply(call, _SWAP_ROWS, x, lu, pivots)
    _apply(call, _SUBSTITUTE, x, lu, UNIT_DIAGONAL=not is_transposed)
    _apply(call, _SUBSTITUTE, x, lu, UNIT_DIAGONAL=is_transposed, BACKWARDS=True)
    if is_transposed:
        _apply(call, _SWAP_ROWS, x, lu, pivots, BACKWARDS=True)
    return _result(call, x, left)


def _reflect(call: Call, a: Tensor, tau: Tensor, b: Tensor, left: bool, transpose: bool) -> Tensor:
    x = _columns(call, b, left)
    _apply(call, _REFLECT, x, a, tau, BACKWARDS=bool(transpose) != bool(left))
    return _result(call, x, left)


def impls() -> Iterator[OpImpl]:
    for op, build, name in ((TRIANGULAR, _solve_triangular, "triangular"), (LU_SOLVE, _lu_solve, "lu-solve")):
        yield OpImpl(op, build, name=name, dtypes={"float32", "int32"}, accepts=refuse_large)
    yield OpImpl(REFLECT, _reflect, name="reflect", dtypes={"float32"}, accepts=refuse_large)


def resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(TRIANGULAR, lambda a, b, upper, left, unitriangular: _result_shape(a, b, left))
    yield ResizeFn(LU_SOLVE, _lu_solve_shape)
    yield ResizeFn(REFLECT, _reflect_shape)
