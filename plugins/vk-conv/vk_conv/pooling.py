"""Max and average pooling over two or three axes, with fixed or adaptive windows.

PyTorch itself turns pooling over one axis into pooling over two.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from vk_conv.geometry import Window, per_axis
from vk_conv.planes import order_like, planes, spatial_size
from vkcore.plugin import FLOATS, Call, OpImpl, ResizeFn, Shader, Tensor, tuning

POOL = Shader(__file__, "pool")
Ints = Sequence[int]


def _pool(
    call: Call, axes: int, x: Tensor, window: Window | None, divisor: int | None = None, counts_padding: bool = False
) -> None:
    """Pools adaptively if `window` is None. An op with a second result, its indices, takes maxima; others average."""
    order, is_maximum = order_like(x, axes), len(call.shapes) == 2
    y, source = call.output(order=order), x.shape[-axes:]
    spans = (
        window.kernel if window else [size // parts + 2 for size, parts in zip(source, y.shape[-axes:], strict=True)]
    )
    elements = math.prod(map(min, spans, source))
    tuned = call.features.tuning.rows
    if elements > (limit := tuning.LONGEST_LOOP * tuned.most_lanes * tuned.window_loads_in_flight):
        raise ValueError(f"a window of {elements} elements is above the limit of {limit}")
    if is_maximum and call.dtypes[1] != "int64":
        raise ValueError("its indices must be int64")
    is_shared = elements > tuned.shared_window
    call.dispatch(
        POOL,
        threads=y.numel * (tuned.most_lanes if is_shared else 1),
        workgroup=tuned.most_lanes,
        writes={"indices": call.output(1, order) if is_maximum and call.used[1] else None},
        params={"divisor": float(divisor or 0)},
        constants={
            "MAXIMUM": is_maximum,
            "ADAPTIVE": not window,
            "COUNTS_PADDING": bool(counts_padding),
            "TEAM": is_shared,
            "AHEAD": tuned.window_loads_in_flight if is_shared else 1,
        },
        parts=[planes(x, y, axes), *([window.part()] if window else [])],
    )


def _window(axes: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints = (1,)) -> Window:
    window = Window.of(axes, kernel, stride or kernel, padding, dilation)
    if any(2 * pad > size for pad, size in zip(window.padding, window.kernel, strict=True)):
        raise ValueError("padding may be at most half of the kernel size")
    return window


def _max_shapes(axes: int, x: Tensor, *args: Any) -> list[tuple[int, ...]]:
    *window, ceil_mode = args
    return [(*x.shape[:-axes], *_window(axes, *window).positions(spatial_size(x, axes), ceil_mode))] * 2


def _max_pool(axes: int, call: Call, x: Tensor, *args: Any) -> None:
    _pool(call, axes, x, _window(axes, *args[:-1]))


def _average_shape(axes: int, x: Tensor, *args: Any) -> tuple[int, ...]:
    *window, ceil_mode, _, divisor = args
    if divisor == 0:
        raise ValueError("the divisor must not be zero")
    return _max_shapes(axes, x, *window, ceil_mode)[0]


def _average_pool(axes: int, call: Call, x: Tensor, *args: Any) -> None:
    *window, _, counts_padding, divisor = args
    _pool(call, axes, x, _window(axes, *window), divisor, counts_padding)


def _adaptive_shape(axes: int, x: Tensor, size: Ints) -> tuple[int, ...]:
    spatial_size(x, axes)
    return (*x.shape[:-axes], *per_axis("output size", size, axes, 0))


def _adaptive_max_shapes(axes: int, x: Tensor, size: Ints) -> list[tuple[int, ...]]:
    return [_adaptive_shape(axes, x, size)] * 2


def _adaptive_pool(axes: int, call: Call, x: Tensor, size: Ints) -> None:
    _pool(call, axes, x, None)


_OPS: dict[str, tuple[Any, Any]] = {
    "aten.max_pool{}d_with_indices.default": (_max_pool, _max_shapes),
    "aten.avg_pool{}d.default": (_average_pool, _average_shape),
    "aten._adaptive_avg_pool{}d.default": (_adaptive_pool, _adaptive_shape),
    "aten.adaptive_max_pool{}d.default": (_adaptive_pool, _adaptive_max_shapes),
}


def impls() -> Iterator[OpImpl]:
    for op, (build, _) in _OPS.items():
        for axes in (2, 3):
            yield OpImpl(
                op.format(axes),
                partial(build, axes),
                accepts=lambda node: None if node["self"].dtype in FLOATS else "it pools only floats",
                half_args=["self"],
            )


def resizers() -> Iterator[ResizeFn]:
    for op, (_, shapes) in _OPS.items():
        for axes in (2, 3):
            yield ResizeFn(op.format(axes), partial(shapes, axes))
