"""Resizing images: nearest, linear and cubic interpolation, with or without antialiasing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from vk_conv.geometry import channels_last, per_axis, three
from vk_conv.planes import order_like, planes, spatial_size
from vkcore.plugin import FLOATS, Call, OpImpl, ResizeFn, Shader, Tensor, tuning

RESAMPLE = Shader(__file__, "resample")
# Up to this height plus width of the result, PyTorch's nearest interpolation may ignore the given scale factors.
_SMALL_IMAGE = 128


class _Request(NamedTuple):
    size: tuple[int, ...]
    align_corners: bool
    factors: Sequence[float | None]


@dataclass(frozen=True)
class _Resampler:
    axes: int
    taps: int  # How many inputs along an axis make one output: 1 for nearest, 2 for linear, 4 for cubic.
    centred: bool = True
    antialias: bool = False
    takes_list: bool = False  # True for the `vec` overload, which takes either a size or a list of factors.

    def _request(self, x: Tensor, size: Sequence[int] | None, *rest: Any) -> _Request:
        source = spatial_size(x, self.axes, needs_batch=True)
        options: Any = rest if self.taps > 1 else (False, *rest)
        align_corners, *factors = options
        if self.takes_list:
            factors = factors[0] or [None] * self.axes
        if len(factors) != self.axes or not all(factor is None or math.isfinite(factor) for factor in factors):
            raise ValueError(f"{factors} are not {self.axes} scale factors")
        if size is None:
            size = [int(length * (factor or 0)) for length, factor in zip(source, factors, strict=True)]
        return _Request(per_axis("output size", size, self.axes, 1), bool(align_corners), factors)

    def shape(self, x: Tensor, *args: Any) -> tuple[int, ...]:
        return (*x.shape[:2], *self._request(x, *args).size)

    def _scale(self, request: _Request, axis: int, source: int) -> float:
        """The distance in the input between neighbouring outputs, rounded as PyTorch rounds it."""
        result, factor = request.size[axis], request.factors[axis]
        if request.align_corners:
            return float(np.float32(source - 1) / np.float32(result - 1)) if result > 1 else 0.0
        if self.taps == 1:
            is_small = self.axes == 2 and sum(request.size) <= _SMALL_IMAGE
            ignores_factor = is_small and not self.centred and result in (source, 2 * source)
        else:
            ignores_factor = self.taps == 2 and result == source
        if factor and factor > 0 and not ignores_factor:
            return 1 / factor
        return float(np.float32(source) / np.float32(result))

    def build(self, call: Call, x: Tensor, *args: Any) -> None:
        request, order = self._request(x, *args), order_like(x, self.axes)
        scales = [self._scale(request, axis, size) for axis, size in enumerate(x.shape[2:])]
        y = call.output(order=order)
        if not self.antialias:
            self._dispatch(call, x, y, scales, {"CENTRED": self.centred and not request.align_corners})
            return
        if max(map(min, (self.taps * scale for scale in scales), x.shape[2:])) > tuning.LONGEST_LOOP:
            raise ValueError(f"antialiasing cannot shrink an axis more than {tuning.LONGEST_LOOP // self.taps} times")
        if x.shape[3] != y.shape[3]:
            narrowed = call.empty((*x.shape[:3], y.shape[3]), "float32", order) if x.shape[2] != y.shape[2] else y
            x = self._dispatch(call, x, narrowed, scales, {"SMOOTHED_AXIS": 2})
        if x.shape[2] != y.shape[2]:
            self._dispatch(call, x, y, scales, {"SMOOTHED_AXIS": 1})
        elif x is not y:
            call.copy(x, y)

    def _dispatch(self, call: Call, x: Tensor, y: Tensor, scales: list[float], constants: dict[str, Any]) -> Tensor:
        run, order = 16 // y.itemsize, channels_last(x.rank)
        is_copy = self.taps == 1 and x.dtype == y.dtype and not y.is_dense
        if not (is_copy and x.shape[1] % run == 0 and x.permute(order).is_aligned(run)):
            run = 1
        call.dispatch(
            RESAMPLE,
            threads=y.numel // run,
            params=three("scale", scales, 1.0),
            constants=constants | {"TAPS": self.taps, "RUN": run},
            parts=[planes(x, y, self.axes)],
        )
        return y


_KINDS = {
    **{f"upsample_nearest{axes}d": _Resampler(axes, 1, centred=False) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": _Resampler(axes, 1) for axes in (1, 2, 3)},
    "upsample_linear1d": _Resampler(1, 2),
    "upsample_bilinear2d": _Resampler(2, 2),
    "upsample_trilinear3d": _Resampler(3, 2),
    "upsample_bicubic2d": _Resampler(2, 4),
    "_upsample_bilinear2d_aa": _Resampler(2, 2, antialias=True),
    "_upsample_bicubic2d_aa": _Resampler(2, 4, antialias=True),
}
_OPS = {
    f"aten.{name}.{overload}": replace(kind, takes_list=overload == "vec")
    for name, kind in _KINDS.items()
    for overload in ("default", "vec")
}


def impls() -> Iterator[OpImpl]:
    for op, kind in _OPS.items():
        yield OpImpl(op, kind.build, dtypes=FLOATS, half_args=["input" if kind.takes_list else "self"])


def resizers() -> Iterator[ResizeFn]:
    for op, kind in _OPS.items():
        yield ResizeFn(op, kind.shape)
