"""PyTorch's rules for axes and broadcasting. Each function raises ValueError for what does not fit."""

from collections.abc import Iterable, Sequence
from typing import Any

from vkcore.plugin import FLOATS, Tensor

Shape = tuple[int, ...]


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def require_integers(*results: Tensor | None) -> None:
    """Refuse float results for a shader that calls `store_int`, which would leave most of their bytes unwritten."""
    require(not any(y and y.dtype in FLOATS for y in results), "it gives integers or bools, not floats")


def same_shape(x: Tensor, *_: Any) -> Shape:
    return x.shape


def wrap_axis(axis: int, rank: int) -> int:
    """`axis` counted from the front. A 0-dim tensor counts as having one axis."""
    rank = max(rank, 1)
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return axis % rank


def wrap_axes(axes: Iterable[int], rank: int) -> list[int]:
    wrapped = [wrap_axis(axis, rank) for axis in axes]
    require(len(set(wrapped)) == len(wrapped), "an axis is named twice")
    return wrapped if rank else []


def broadcast(*shapes: Sequence[int]) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(result) - len(shape)):
            if size != 1:
                if result[axis] not in (1, size):
                    raise ValueError(f"shapes {[list(shape) for shape in shapes]} do not broadcast")
                result[axis] = size
    return tuple(result)


def with_size(sizes: Sequence[int], axis: int, *new: int) -> Shape:
    """`sizes` with the item at `axis` replaced by none, one or several."""
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else x.broadcast_to((1,))


def axes_last(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute([*(axis for axis in range(x.rank) if axis not in axes), *axes])


def axis_last(x: Tensor, axis: int) -> Tensor:
    return axes_last(at_least_1d(x), [wrap_axis(axis, x.rank)])


def power_of_two(count: int) -> int:
    """The smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
