"""The kernels in which a workgroup holds one matrix: LU, Cholesky, QR, singular values and the pseudoinverse."""

import math
from collections.abc import Iterator
from typing import Any

from vk_linalg.shapes import Shape, refuse_large, split, transposed
from vkcore.plugin import Call, Graph, Node, OpImpl, Part, PassContext, ResizeFn, Shader, Tensor, tuning, walk

LU, CHOLESKY, QR = "aten.linalg_lu_factor_ex.default", "aten.linalg_cholesky_ex.default", "aten.geqrf.default"
SVD, PINV, CHECK = "aten._linalg_svd.default", "vk_linalg.pinv.default", "aten._linalg_check_errors.default"
_LU, _CHOLESKY, _QR, _JACOBI, _CHECK = (Shader(__file__, name) for name in ("lu", "cholesky", "qr", "jacobi", "check"))
_SINGULAR = "a matrix is singular: its pivot number {} is zero. Pass one that has an inverse"
_INDEFINITE = "a matrix is not positive definite, from its leading minor of order {}. Pass one that is"
_UNSOLVED = "the singular values of matrix {} of the batch were not found. Check it for NaN and infinities"


def _dispatch(call: Call, shader: Shader, a: Tensor, y: Tensor, more: Part, fault: str = "") -> None:
    *batch, rows, cols = a.shape
    size = max(4, 1 << (max(rows, cols, 1) - 1).bit_length())  # It is a power of two, so that few pipelines serve.
    call.dispatch(
        shader,
        groups=math.prod(batch),
        workgroup=max(size, call.features.subgroup_size),
        reads={"a": a},
        writes={"y": y},
        params={"rows": rows, "cols": cols},
        constants={"SIZE": size},
        flops=a.numel * size * (200 if shader is _JACOBI else 8),  # Jacobi's method makes many passes.
        parts=[more, walk([a, y if y.shape == a.shape else a])],
        fault=fault,
    )


def _check(call: Call, info: Tensor, fault: str) -> None:
    call.dispatch(
        _CHECK, threads=info.numel, reads={"info": call.dense(info)}, params={"count": info.numel}, fault=fault
    )


def _lu_shapes(a: Tensor, pivot: bool, check_errors: bool) -> list[Shape]:
    batch, rows, cols = split(a)
    return [a.shape, (*batch, min(rows, cols)), batch]


def _lu(call: Call, a: Tensor, pivot: bool, check_errors: bool) -> None:
    _dispatch(call, _LU, a, call.output(), Part(writes={"pivots": call.output(1), "info": call.output(2)}))
    if check_errors:
        _check(call, call.output(2), _SINGULAR)


def _cholesky(call: Call, a: Tensor, upper: bool, check_errors: bool) -> None:
    info = call.output(1)
    _dispatch(call, _CHOLESKY, transposed(a, upper), transposed(call.output(), upper), Part(writes={"info": info}))
    if check_errors:
        _check(call, info, _INDEFINITE)


def _qr(call: Call, a: Tensor) -> None:
    _dispatch(call, _QR, a, call.output(), Part(writes={"tau": call.output(1)}))


def _svd_shapes(a: Tensor, *_: Any) -> list[Shape]:
    batch, rows, cols = split(a, most=tuning.LARGEST_JACOBI_MATRIX)
    return [(0,), (*batch, min(rows, cols)), (0,)]


def _singular_values(call: Call, a: Tensor, *_: Any) -> list[Tensor]:
    if a.numel:
        tall = transposed(a, a.shape[-2] < a.shape[-1])
        _dispatch(call, _JACOBI, tall, call.output(1), Part(reads={"atol": None, "rtol": None}), _UNSOLVED)
    return [call.output(index) for index in range(3)]


def drop_singular_vectors(graph: Graph, context: PassContext) -> int:
    """Tracing asks for the vectors even in `svdvals`, as a gradient would need them."""
    count = 0
    for node in graph.find(SVD):
        left, values, right = node.outputs
        if node["compute_uv"] is not True or any(x.users or graph.leaves(x) for x in (left, right)):
            continue
        outputs = left.like(shape=(0,)), values.like(), right.like(shape=(0,))
        if context.impl(lean := Node(SVD, node.named | {"compute_uv": False}, outputs)):
            graph.replace(values, graph.insert(lean).outputs[1])
            graph.remove(node)
            count += 1
    return count


def _pinv_shape(a: Tensor, atol: Tensor, rtol: Tensor) -> Shape:
    batch, rows, cols = split(a, most=tuning.LARGEST_JACOBI_MATRIX)
    return (*batch, cols, rows)


def _pinv(call: Call, a: Tensor, atol: Tensor, rtol: Tensor) -> None:
    y, is_wide = call.output(), a.shape[-2] < a.shape[-1]
    if a.numel:
        atol, rtol = (call.dense(x.broadcast_to(a.shape[:-2]), "float32") for x in (atol, rtol))
        more = Part(reads={"atol": atol, "rtol": rtol}, constants={"INVERTS": True})
        _dispatch(call, _JACOBI, transposed(a, is_wide), transposed(y, not is_wide), more, _UNSOLVED)


def _check_errors(call: Call, info: Tensor, api_name: str, is_matrix: bool) -> None:
    _check(call, info, _INDEFINITE if "cholesky" in str(api_name) else _SINGULAR)


def _refuse_lu(node: Node) -> str | None:
    return refuse_large(node) if node["pivot"] is True else "it does not pivot"


def _refuse_jacobi(node: Node) -> str | None:
    if node.op == SVD and node["compute_uv"] is not False:
        return "the signs of its singular vectors would differ from eager's"
    return refuse_large(node, tuning.LARGEST_JACOBI_MATRIX)


def _refuse_check(node: Node) -> str | None:
    """Codes that PyTorch computed are best checked there too."""
    maker = node["info"].producer
    is_ours = maker is None or (
        maker.op in (LU, CHOLESKY) and maker.source.dtype == "float32" and not refuse_large(maker)
    )
    return None if is_ours else "it checks an op that runs in PyTorch"


def impls() -> Iterator[OpImpl]:
    dtypes = {"float32", "int32"}
    yield OpImpl(LU, _lu, name="lu", dtypes=dtypes, accepts=_refuse_lu)
    yield OpImpl(CHOLESKY, _cholesky, name="cholesky", dtypes=dtypes, accepts=refuse_large)
    yield OpImpl(QR, _qr, name="qr", dtypes=dtypes, accepts=refuse_large)
    yield OpImpl(SVD, _singular_values, name="svdvals", dtypes=dtypes, accepts=_refuse_jacobi)
    yield OpImpl(PINV, _pinv, name="pinv", dtypes=dtypes, accepts=_refuse_jacobi)
    yield OpImpl(CHECK, _check_errors, dtypes={"int32"}, accepts=_refuse_check)


def resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(LU, _lu_shapes)
    yield ResizeFn(CHOLESKY, lambda a, *_: [a.shape, split(a, is_square=True)[0]])
    yield ResizeFn(QR, lambda a: _lu_shapes(a, True, False)[:2])
    yield ResizeFn(SVD, _svd_shapes)
    yield ResizeFn(PINV, _pinv_shape)
    yield ResizeFn(CHECK, lambda *_: [])
