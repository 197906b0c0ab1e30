"""Ops that move elements to places known from the shapes alone: casts, joins, pads and updates of a view."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

from vk_aten import views
from vk_aten.elementwise import as_int64, output_like, refuse_complex
from vk_aten.shapes import Shape, at_least_1d, require, same_shape, with_size, wrap_axes, wrap_axis
from vk_aten.table import Table
from vkcore.plugin import FLOATS, TYPE_CODES, Call, Expr, Node, Shader, Tensor

OPS = Table()
CAT, REMAP = Shader(__file__, "cat"), Shader(__file__, "remap")
_CONSTANT, _REFLECT, _REPLICATE, _FLIP = range(4)  # The same numbers are in remap.comp.


def _cast_formula(node: Node, x: Expr, *_: Any) -> Expr | None:
    dtype = node.output.dtype
    return x if dtype in FLOATS else Expr.of("select", x, 1, 0) if dtype == "bool" else None


@OPS.op("_to_copy", same_shape, formula=_cast_formula)
def _cast(call: Call, x: Tensor, *_: Any) -> Tensor:
    return x if x.dtype == call.dtypes[0] else call.copy(x, output_like(call, [x]))


def _reinterpreted_shape(x: Tensor, dtype: str) -> Shape:
    size = Tensor.allocate((), dtype).itemsize
    if size == x.itemsize:
        return x.shape
    require(x.rank and x.shape[-1] * x.itemsize % size == 0, f"{x.dtype}{list(x.shape)} cannot be read as {dtype}")
    return (*x.shape[:-1], x.shape[-1] * x.itemsize // size)


@OPS.op("view.dtype view_copy.dtype", _reinterpreted_shape)
def _reinterpret(call: Call, x: Tensor, dtype: str) -> Tensor:
    x, like = call.dense(x), Tensor.allocate(call.shapes[0], dtype)
    return _cast(call, replace(like, storage=x.storage, offset=x.extent[0] // like.itemsize))


def fit_source(source: Tensor, shape: Sequence[int]) -> Tensor:
    """`source` broadcast to `shape`. As in an assignment, it may have more leading axes of 1."""
    while source.rank > len(shape) and source.shape[0] == 1:
        source = views.select(source, 0, 0)
    return source.broadcast_to(shape)


@OPS.op("copy", same_shape)
def _copy(call: Call, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return _cast(call, fit_source(source, x.shape))


def _update_view(view: Callable[..., Tensor], call: Call, x: Tensor, source: Tensor, *args: Any) -> Tensor:
    result = call.updated(x)
    part = view(result, *args)
    call.copy(fit_source(source, part.shape), part, guarded=True)
    return result


def _view_of_unique_elements(x: Tensor, *geometry: Any) -> Tensor:
    view, span = views.strided_view(x, *geometry), 1
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        require(size < 2 or stride >= span or not view.numel, "the view may hold an element twice")
        span += stride * (size - 1)
    return view


def _updated_shape(view: Callable[..., Tensor], x: Tensor, source: Tensor, *args: Any) -> Shape:
    fit_source(source, view(Tensor.allocate(x.shape, x.dtype), *args).shape)
    return x.shape


for _name, _view in {
    "slice_scatter": views.slice_of,
    "select_scatter": views.select,
    "diagonal_scatter": views.diagonal,
    "as_strided_scatter": _view_of_unique_elements,
}.items():
    OPS.add(_name, partial(_updated_shape, _view), partial(_update_view, _view))


def _cat_shape(tensors: Sequence[Tensor], axis: int) -> Shape:
    shapes = [x.shape for x in tensors if x.shape != (0,)]  # PyTorch ignores a tensor of shape (0,), at any rank.
    if not shapes:
        return (0,)
    axis = wrap_axis(axis, len(shapes[0]))
    others = {(len(shape), with_size(shape, axis)) for shape in shapes}
    require(len(others) == 1, f"shapes {[list(shape) for shape in shapes]} cannot be joined along axis {axis}")
    return with_size(shapes[0], axis, sum(shape[axis] for shape in shapes))


@OPS.op("cat", _cat_shape)
def _cat(call: Call, tensors: Sequence[Tensor], axis: int) -> None:
    tensors = [x for x in tensors if x.numel]
    axis = wrap_axis(axis, tensors[0].rank)
    whole = max(tensors, key=lambda x: x.numel)
    # Rows that are joined end to end, as in a rotary table, are then read as whole rows.
    order = whole.order if 0 not in whole.strides and axis < whole.rank - 1 else tuple(range(whole.rank))
    y = call.output(order=order).permute(order)
    dtype = whole.dtype if all(x.dtype == whole.dtype for x in tensors) else y.dtype
    pieces = [(x if x.dtype == dtype else call.dense(x, dtype)).permute(order) for x in tensors]
    axis = order.index(axis)
    unit = 16 // y.itemsize
    if (
        dtype not in FLOATS
        or dtype != y.dtype
        or not all(x.is_aligned(unit) and not x.shape[-1] % unit for x in pieces)
    ):
        unit = 1
    sizes = [(*x.shape[:-1], x.shape[-1] // unit) for x in (y, *pieces)]
    starts = accumulate((shape[axis] for shape in sizes[1:-1]), initial=0)
    strides = [step for x in pieces for step in (*(stride // unit for stride in x.strides[:-1]), x.strides[-1])]
    call.dispatch(
        CAT,
        threads=y.numel // unit,
        reads={"pieces": pieces},
        writes={"y": y},
        params={"table": [*sizes[0], *starts, *strides], "piece_count": len(pieces), "count": y.numel // unit},
        constants={"RANK": y.rank, "AXIS": axis, "PIECE_TYPE": TYPE_CODES[dtype], "WIDE": unit > 1},
    )


def _repeat_shape(x: Tensor, repeats: Sequence[int]) -> Shape:
    sizes = (1,) * (len(repeats) - x.rank) + x.shape
    return tuple(count * size for count, size in zip(repeats, sizes, strict=True))


@OPS.op("repeat", _repeat_shape, is_view=True)
def _repeat(call: Call, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = x.broadcast_to((1,) * (len(repeats) - x.rank) + x.shape)
    sizes = [size for pair in zip(repeats, x.shape, strict=True) for size in pair]
    return call.reshape(x.strided(sizes, [step for stride in x.strides for step in (0, stride)]), call.shapes[0])


def _remap(call: Call, x: Tensor, mode: int, shifts: Sequence[int], value: float = 0) -> None:
    """Pad or flip `x`. For each axis, `shifts` holds the padding before it, or else whether to flip it."""
    order = x.order if 0 not in x.strides else range(x.rank)
    y = call.output(order=order)
    rows = [(y.shape[axis], x.shape[axis], x.strides[axis], shifts[axis]) for axis in reversed(order)]
    whole = 0 if y.dtype in FLOATS else as_int64(bool(value) if y.dtype == "bool" else value)
    call.dispatch(
        REMAP,
        threads=y.numel,
        reads={"x": x},
        writes={"y": y},
        params={
            "table": [item for row in rows for item in row],
            "count": y.numel,
            "whole": whole,
            "real": float(value),
        },
        constants={"RANK": x.rank, "MODE": mode},
    )


@OPS.op("flip", same_shape)
def _flip(call: Call, x: Tensor, axes: Sequence[int]) -> Tensor | None:
    if not (axes := wrap_axes(axes, x.rank)):
        return _cast(call, x)
    _remap(call, at_least_1d(x), _FLIP, [axis in axes for axis in range(x.rank)])
    return None


def _margins(x: Tensor, pads: Sequence[int]) -> list[tuple[int, int]]:
    """The padding before and after each axis of `x`."""
    require(len(pads) <= 2 * x.rank and all(abs(pad) < 2**30 for pad in pads), f"pads {list(pads)} do not fit")
    return [(0, 0)] * (x.rank - len(pads) // 2) + list(zip(pads[::2], pads[1::2], strict=True))[::-1]


def _padded_shape(mode: int, x: Tensor, pads: Sequence[int], *_: Any) -> Shape:
    shape = []
    for size, margin in zip(x.shape, _margins(x, pads), strict=True):
        widest = max(margin)
        fits = widest <= 0 or mode == _CONSTANT or size > (widest if mode == _REFLECT else 0)
        require(fits and size + sum(margin) >= 0, f"pads {list(pads)} do not fit shape {list(x.shape)}")
        shape.append(size + sum(margin))
    return tuple(shape)


def _pad(mode: int, call: Call, x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor | None:
    if not any(pads):
        return _cast(call, x)
    _remap(call, x, mode, [before for before, _ in _margins(x, pads)], value)
    return None


for _names, _mode in {
    "constant_pad_nd": _CONSTANT,
    "reflection_pad1d reflection_pad2d reflection_pad3d": _REFLECT,
    "replication_pad1d replication_pad2d replication_pad3d": _REPLICATE,
}.items():
    OPS.add(_names, partial(_padded_shape, _mode), partial(_pad, _mode), accepts=refuse_complex)
