"""Sampling images and volumes at given positions."""

from collections.abc import Iterator
from functools import partial

from vk_conv.planes import order_like, planes, spatial_size
from vkcore.plugin import FLOATS, Call, OpImpl, ResizeFn, Shader, Tensor

GRID_SAMPLE = Shader(__file__, "grid_sample")
# How many inputs along an axis make one output, for PyTorch's modes 0 (linear), 1 (nearest) and 2 (cubic).
_TAPS = {0: 2, 1: 1, 2: 4}
_OPS = {"aten.grid_sampler_2d.default": 2, "aten.grid_sampler_3d.default": 3}


def _shape(axes: int, x: Tensor, grid: Tensor, mode: int, outside: int, align_corners: bool) -> tuple[int, ...]:
    spatial_size(x, axes, needs_batch=True)
    if grid.rank != x.rank or (grid.shape[0], grid.shape[-1]) != (x.shape[0], axes):
        raise ValueError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    if mode not in _TAPS or outside not in (0, 1, 2) or (_TAPS[mode], axes) == (4, 3):
        raise ValueError(f"there is no interpolation mode {mode} with padding mode {outside} over {axes} axes")
    return (*x.shape[:2], *grid.shape[1:-1])


def _sample(call: Call, x: Tensor, grid: Tensor, mode: int, outside: int, align_corners: bool) -> None:
    axes = x.rank - 2
    y = call.output(order=order_like(x, axes))
    call.dispatch(
        GRID_SAMPLE,
        threads=y.numel,
        reads={"grid": call.dense(grid)},
        constants={"TAPS": _TAPS[mode], "OUTSIDE": outside, "ALIGN_CORNERS": bool(align_corners)},
        parts=[planes(x, y, axes)],
    )


def impls() -> Iterator[OpImpl]:
    for op in _OPS:
        yield OpImpl(op, _sample, dtypes=FLOATS, half_args=["input"])


def resizers() -> Iterator[ResizeFn]:
    for op, axes in _OPS.items():
        yield ResizeFn(op, partial(_shape, axes))
