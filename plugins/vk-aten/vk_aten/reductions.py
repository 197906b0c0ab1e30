"""Reductions over any axes. Long ones run in rounds, which bounds both rounding errors and each thread's loop."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Any

from vk_aten.shapes import Shape, axes_last, power_of_two, require, require_integers, wrap_axes
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Shader, Tensor, walk

OPS = Table()
REDUCE = Shader(__file__, "reduce_rows")
Axes = int | Sequence[int] | None


class Combine(IntEnum):
    """The ways to combine two numbers. The same codes are in combine.glsl."""

    SUM = 0
    PRODUCT = 1
    MAXIMUM = 2
    MINIMUM = 3
    ANY = 4
    LOG_SUM_EXP = 5
    REPLACE = 6


def wide_dtype(is_real: bool) -> str:
    return "float32" if is_real else "int64"


def reduce(
    call: Call,
    op: Combine,
    x: Tensor,
    axes: Sequence[int],
    y: Tensor | None,
    *,
    places: Tensor | None = None,
    centre: Tensor | None = None,
    divisor: float | None = None,
) -> None:
    """Reduce `x` over `axes` into `y`. For a maximum or minimum, `places` gets the index of the element picked.

    Both are dense, and have one element for each position along the other axes. With `centre`, the squared distances
    from it are reduced instead. With `divisor`, the result is divided by it.
    """
    tuned = call.features.tuning.rows
    axes = sorted(axes) if places else sorted(axes, key=lambda axis: -x.strides[axis])
    width = math.prod(x.shape[axis] for axis in axes)
    rows = math.prod(size for axis, size in enumerate(x.shape) if axis not in axes)
    require(all(result.numel == rows for result in (y, places, centre) if result), "its shapes do not fit together")
    is_real = op != Combine.ANY and any(tensor.dtype in FLOATS for tensor in (x, y) if tensor)
    require_integers(places, None if is_real else y)
    strides = [(stride, axis) for axis, stride in enumerate(x.strides) if stride and x.shape[axis] > 1]
    across = bool(strides) and min(strides)[1] not in axes
    x, x_places = axes_last(x, axes), None
    while True:
        neighbours = min(power_of_two(rows), tuned.neighbouring_rows) if across else 1
        lanes = min(power_of_two(width // tuned.items), tuned.most_lanes // neighbours)
        chunk = lanes * tuned.most_reduced_items
        chunks = max(-(-width // chunk), 1)
        partials, partial_places = y, places
        if chunks > 1:
            partials = call.empty((rows, chunks), wide_dtype(is_real))
            partial_places = places and call.empty((rows, chunks), "int32")
        call.dispatch(
            REDUCE,
            threads=rows * chunks * lanes,
            workgroup=min(max(power_of_two(rows * chunks * lanes), tuned.least_workgroup), tuned.most_lanes),
            reads={"x": x, "x_places": x_places, "centre": centre},
            writes={"y": partials, "y_places": partial_places},
            params={"rows": rows, "width": width, "chunk": chunk, "chunks": chunks, "divisor": divisor or 0.0},
            constants={
                "OP": int(op),
                "IS_REAL": is_real,
                "LANES": lanes,
                "ACROSS": across,
                "DIVIDES": chunks == 1 and divisor is not None,
            },
            parts=[walk([x])],
        )
        if chunks == 1 or partials is None:
            return
        x, x_places, centre, width, across = partials, partial_places, None, chunks, False


def moments(call: Call, x: Tensor, axes: Sequence[int], variance: Tensor, correction: float = 0) -> Tensor:
    """Writes the variance and returns the mean, as float32 of the same shape."""
    count = math.prod(x.shape[axis] for axis in axes)
    mean = call.empty(variance.shape, "float32")
    reduce(call, Combine.SUM, x, axes, mean, divisor=float(count))
    reduce(call, Combine.SUM, x, axes, variance, centre=mean, divisor=max(float(count - correction), 0.0))
    return mean


def cast_first(call: Call, x: Tensor, dtype: str | None) -> Tensor:
    """`x` cast to an op's `dtype` argument. A cast that only widens is skipped, since the kernels do that anyway."""
    widens = dtype in (None, x.dtype, "float32") or (dtype == "int64" and x.dtype not in FLOATS)
    return x if widens else call.dense(x, dtype)


def _axes(x: Tensor, axes: Axes) -> list[int]:
    """The axes to reduce, counted from the front. None and () both mean all of them."""
    return wrap_axes([axes] if isinstance(axes, int) else axes or range(x.rank), x.rank)


def reduced_shape(x: Tensor, axes: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes)


def _shape(x: Tensor, axes: Axes = None, keepdim: bool = False, *_: Any) -> Shape:
    return reduced_shape(x, _axes(x, axes), keepdim)


def _picked_shape(x: Tensor, axes: Axes = None, keepdim: bool = False) -> Shape:
    require(all(x.shape[axis] for axis in _axes(x, axes)), "there is no element to pick")
    return _shape(x, axes, keepdim)


def _total(op: Combine, call: Call, x: Tensor, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> None:
    reduce(call, op, cast_first(call, x, dtype), _axes(x, axes), call.output())


def _mean(call: Call, x: Tensor, axes: Axes, keepdim: bool, dtype: str | None) -> None:
    axes = _axes(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    reduce(call, Combine.SUM, cast_first(call, x, dtype), axes, call.output(), divisor=float(count))


def _place(op: Combine, call: Call, x: Tensor, axis: int | None, keepdim: bool) -> None:
    reduce(call, op, x, _axes(x, axis), None, places=call.output())


def _value_and_place(op: Combine, call: Call, x: Tensor, axis: int, keepdim: bool) -> None:
    reduce(call, op, x, _axes(x, axis), call.output(0), places=call.output(1) if call.used[1] else None)


def _any_axes(x: Tensor, axes: Axes) -> list[int]:
    return [] if axes == () else _axes(x, axes)


OPS.add("sum.dim_IntList", _shape, partial(_total, Combine.SUM))
OPS.add("prod.dim_int", _shape, partial(_total, Combine.PRODUCT))
OPS.add("prod", lambda x, dtype: (), lambda call, x, dtype: _total(Combine.PRODUCT, call, x, dtype=dtype))
OPS.add("mean.dim", _shape, _mean)
OPS.add("mean", lambda x, dtype: (), lambda call, x, dtype: _mean(call, x, None, False, dtype))
OPS.add(
    "any any.dim any.dims",
    lambda x, axes=None, keepdim=False: reduced_shape(x, _any_axes(x, axes), keepdim),
    lambda call, x, axes=None, keepdim=False: reduce(call, Combine.ANY, x, _any_axes(x, axes), call.output()),
)
for _name, _op in (("max", Combine.MAXIMUM), ("min", Combine.MINIMUM)):
    OPS.add(f"{_name} a{_name}", _picked_shape, partial(_total, _op))
    OPS.add(f"arg{_name}", _picked_shape, partial(_place, _op))
    OPS.add(f"{_name}.dim", lambda *args: [_picked_shape(*args)] * 2, partial(_value_and_place, _op))


@OPS.op("var.correction", lambda x, axes, correction, keepdim: _shape(x, axes, keepdim), dtypes=FLOATS)
def _variance(call: Call, x: Tensor, axes: Axes, correction: float | None, keepdim: bool) -> None:
    moments(call, x, _axes(x, axes), call.output(), 1 if correction is None else correction)
