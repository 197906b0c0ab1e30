"""Matrix products: linear, mm, addmm and bmm."""

import math
from collections.abc import Iterator

import numpy as np

from vk_aten.matmul_as_linear import LINEAR, as_linear
from vk_aten.matmul_kernels import multiply
from vk_aten.matmul_outer import outer_products
from vkcore.plugin import FLOATS, INTEGERS, Call, Node, OpImpl, Pass, ResizeFn, Tensor

MM, ADDMM, BMM = "aten.mm.default", "aten.addmm.default", "aten.bmm.default"


def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    rows, cols, depth = math.prod(x.shape[:-1]), math.prod(weight.shape[:-1]), x.shape[-1]
    if bias is not None:
        bias = call.reshape(bias.broadcast_to((*x.shape[:-1], *weight.shape[:-1])), (rows, cols))
    multiply(call, call.reshape(x, (1, rows, depth)), call.reshape(weight, (1, cols, depth)), bias)


def _as_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return a.broadcast_to((1, *a.shape)), b.broadcast_to((1, *b.shape)).permute((0, 2, 1))


def _addmm(call: Call, bias: Tensor | None, a: Tensor, b: Tensor, beta: float, alpha: float) -> None:
    multiply(call, *_as_batch(a, b), bias, beta, alpha, left=1)


def _mm(call: Call, a: Tensor, b: Tensor) -> None:
    multiply(call, *_as_batch(a, b))


def _bmm(call: Call, a: Tensor, b: Tensor) -> None:
    multiply(call, a, b.permute((0, 2, 1)))


def _is_projection(node: Node) -> str | None:
    weight, bias = node["weight"], node["bias"]
    is_regular = weight.rank == 2 and (bias is None or bias.shape == weight.shape[:1])
    return None if is_regular else "its weight and bias do not have one row for each output feature"


def _is_plain(node: Node) -> str | None:
    dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if not value.is_scalar}
    return None if dtypes <= FLOATS or dtypes <= INTEGERS else "it mixes floats and integers"


def impls() -> Iterator[OpImpl]:
    yield OpImpl(
        LINEAR,
        _linear,
        dtypes=FLOATS,
        accepts=_is_projection,
        takes_epilogue=True,
        feature_args=["weight", "bias"],
        half_args=["input", "weight"],
        bound=lambda node, bound: bound(node["input"]).projected(node["weight"]) + bound(node["bias"]),
        scales_rows=True,
    )
    for op, build, left in ((MM, _mm, "self"), (ADDMM, _addmm, "mat1"), (BMM, _bmm, "self")):
        yield OpImpl(op, build, dtypes=FLOATS, takes_epilogue=True, half_args=[left, "mat2"])
    # These take the remaining cases, without fusion: integers, and linear with a vector weight or a broadcast bias.
    for op, plain in ((LINEAR, _linear), (MM, _mm), (ADDMM, _addmm), (BMM, _bmm)):
        yield OpImpl(op, plain, dtypes=FLOATS | INTEGERS, accepts=_is_plain, priority=-1)  # type: ignore[arg-type]


def _with_bias(shape: tuple[int, ...], bias: Tensor | None) -> tuple[int, ...]:
    if bias is not None and np.broadcast_shapes(bias.shape, shape) != shape:
        raise ValueError(f"a bias of shape {list(bias.shape)} does not fit a result of shape {list(shape)}")
    return shape


def _linear_shape(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[int, ...]:
    if x.rank == 0 or weight.rank not in (1, 2) or x.shape[-1] != weight.shape[-1]:
        raise ValueError(f"a weight of shape {list(weight.shape)} does not fit an input of shape {list(x.shape)}")
    return _with_bias((*x.shape[:-1], *weight.shape[:-1]), bias)


def _product_shape(a: Tensor, b: Tensor, rank: int) -> tuple[int, ...]:
    if (a.rank, b.rank) != (rank, rank) or a.shape[:-2] != b.shape[:-2] or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    return (*a.shape[:-1], b.shape[-1])


def resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(LINEAR, _linear_shape)
    yield ResizeFn(MM, lambda a, b: _product_shape(a, b, 2))
    yield ResizeFn(ADDMM, lambda bias, a, b, beta, alpha: _with_bias(_product_shape(a, b, 2), bias))
    yield ResizeFn(BMM, lambda a, b: _product_shape(a, b, 3))


def passes() -> Iterator[Pass]:
    yield Pass("outer-products", outer_products, phase="simplify", before=["as-linear"])
    yield Pass("as-linear", as_linear, phase="simplify")
