"""Ops that only rearrange elements, and so cost no dispatch."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from vk_aten.shapes import Shape, at_least_1d, require, same_shape, with_size, wrap_axes, wrap_axis
from vk_aten.table import Table
from vkcore.plugin import Call, Tensor

OPS = Table()


def _view(names: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        OPS.add(names, lambda *args: function(*args).shape, lambda call, *args: function(*args), is_view=True)
        return function

    return register


OPS.add("alias clone detach lift_fresh_copy", same_shape, lambda call, x: x, is_view=True)
_view("permute")(Tensor.permute)


@_view("expand")
def expand(x: Tensor, sizes: Sequence[int], implicit: bool = False) -> Tensor:
    known = (-1,) * (len(sizes) - x.rank) + x.shape
    return x.broadcast_to([old if new == -1 else new for old, new in zip(known, sizes, strict=True)])


@_view("slice.Tensor")
def slice_of(x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    require(step > 0, "a slice's step must be positive")
    axis = wrap_axis(axis, x.rank)
    chosen = range(x.shape[axis])[start:end:step]
    return x.narrow(axis, chosen.start, len(chosen), step)


@_view("select.int")
def select(x: Tensor, axis: int, index: int) -> Tensor:
    axis = wrap_axis(axis, x.rank)
    size = x.shape[axis]
    require(-size <= index < size, f"index {index} is out of range for an axis of {size}")
    return x.strided(with_size(x.shape, axis), with_size(x.strides, axis), index % size * x.strides[axis])


@_view("unsqueeze")
def unsqueeze(x: Tensor, axis: int) -> Tensor:
    axis = wrap_axis(axis, x.rank + 1)
    return x.strided((*x.shape[:axis], 1, *x.shape[axis:]), (*x.strides[:axis], 1, *x.strides[axis:]))


@_view("squeeze.dims")
def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    named = wrap_axes(axes, x.rank)
    kept = [axis for axis, size in enumerate(x.shape) if size != 1 or axis not in named]
    return x.strided([x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept])


@_view("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    first, second = wrap_axes((first, second), x.rank)
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[first] - row, x.shape[second] - column), 0)
    kept = [axis for axis in range(x.rank) if axis not in (first, second)]
    return x.strided(
        [*(x.shape[axis] for axis in kept), length],
        [*(x.strides[axis] for axis in kept), x.strides[first] + x.strides[second]],
        row * x.strides[first] + column * x.strides[second] if length else 0,
    )


@_view("unfold")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis = wrap_axis(axis, x.rank)
    require(step > 0 and 0 <= size <= at_least_1d(x).shape[axis], f"windows of {size} by {step} do not fit")
    if not x.rank:
        return x.strided([size], [1])
    count, stride = (x.shape[axis] - size) // step + 1, x.strides[axis]
    return x.strided([*with_size(x.shape, axis, count), size], [*with_size(x.strides, axis, stride * step), stride])


def _reshaped(x: Tensor, sizes: Sequence[int]) -> Shape:
    known = math.prod(size for size in sizes if size != -1)
    shape = tuple(x.numel // max(known, 1) if size == -1 else size for size in sizes)
    fits = math.prod(shape) == x.numel and min(shape, default=0) >= 0
    require(fits, f"{list(x.shape)} cannot be reshaped to {list(sizes)}")
    return shape


OPS.add("view", _reshaped, lambda call, x, sizes: call.reshape(x, call.shapes[0]), is_view=True)


def _split(x: Tensor, lengths: Sequence[int], axis: int) -> list[Tensor]:
    axis = wrap_axis(axis, x.rank)
    require(sum(lengths) == x.shape[axis], f"lengths {list(lengths)} do not add up to {x.shape[axis]}")
    return [x.narrow(axis, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


OPS.add(
    "split_with_sizes",
    lambda *args: [part.shape for part in _split(*args)],
    lambda call, *args: _split(*args),
    is_view=True,
)


def strided_view(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Tensor:
    """`as_strided` of dense `x`. The compiler has restated the strides for x's elements in row-major order."""
    view = x.strided(sizes, strides, offset or 0)
    require(not view.numel or x.extent[0] <= view.extent[0] <= view.extent[1] <= x.extent[1], "it leaves its tensor")
    return view


def _given_shape(x: Tensor, sizes: Sequence[int], *_: Any) -> Shape:
    return tuple(sizes)


@OPS.op("as_strided", _given_shape, is_view=True)
def _as_strided(call: Call, x: Tensor, *geometry: Any) -> Tensor:
    return strided_view(x if x.is_dense else call.dense(x), *geometry)
