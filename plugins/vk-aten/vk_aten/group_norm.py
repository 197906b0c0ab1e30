"""Group norm. Between convolutions it reads and writes channels-last, and applies the activation that follows it."""

import math
from typing import Any

from vk_aten.normalization import require_shape, standardize
from vk_aten.shapes import Shape, power_of_two, require
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Call, Shader, Tensor

OPS = Table()
CHANNEL_MOMENTS, GROUP_MOMENTS, SCALE_CHANNELS = (
    Shader(__file__, name) for name in ("channel_moments", "group_moments", "scale_channels")
)
_WORKGROUP = 256


def _shapes(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> list[Shape]:
    fits = groups > 0 and channels % groups == 0 and x.numel == batch * channels * area
    require(fits, f"{list(x.shape)} is not {groups} groups of channels")
    require_shape((weight, bias), (channels,))
    return [x.shape, (batch, groups), (batch, groups)]


@OPS.op("native_group_norm", _shapes, dtypes=FLOATS, takes_epilogue=True)
def _group_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, images: int, channels: int, pixels: int, groups: int, eps: float
) -> None:
    is_channels_last = x.shape[:2] == (images, channels) and x.strides[1] == 1 and pixels > 1
    if is_channels_last and x.numel and channels % 4 == 0 and not any(call.used[1:]):
        return _channels_last(call, x, weight, bias, groups, eps)
    shape = (images, groups, channels // groups, pixels)
    affine = [tensor and call.reshape(tensor, (*shape[1:3], 1)) for tensor in (weight, bias)]
    y = call.empty(x.shape, "float32") if call.epilogue else call.output()
    standardize(call, call.reshape(x, shape), call.reshape(y, shape), (2, 3), affine, pixels, eps)
    if call.epilogue:
        call.elementwise(call.epilogue.steps, [y, y, *call.epilogue.operands])


def _channels_last(call: Call, x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> None:
    (images, channels), pixels, order = x.shape[:2], math.prod(x.shape[2:]), (0, *range(2, x.rank), 1)
    x = call.dense(x.permute(order))
    moments, slab = _channel_moments(call, x, pixels)
    statistics = {name: call.empty((images, channels), "float32") for name in ("means", "factors")}
    call.dispatch(
        GROUP_MOMENTS,
        groups=images * groups,
        reads={"moments": moments, "weight": weight and call.dense(weight)},
        writes=statistics,
        params={"pixels": pixels, "slab": slab, "groups": groups, "members": channels // groups, "eps": float(eps)},
    )
    call.dispatch(
        SCALE_CHANNELS,
        threads=x.numel // 4,
        reads={"x": x, "bias": bias and call.dense(bias), **statistics},
        params={"count": x.numel // 4, "pixels": pixels, "channels": channels},
        parts=[call.store_with_epilogue(order)],
    )


def _channel_moments(call: Call, x: Tensor, pixels: int) -> tuple[Tensor, int]:
    """The moments of each channel over slabs of pixels, and the pixels of a slab. `x` has its channels last."""
    tuned, images, channels = call.features.tuning.rows, x.shape[0], x.shape[-1]
    quads = min(power_of_two(channels // 4), tuned.channel_quads)
    blocks, step = images * -(-channels // (4 * quads)), _WORKGROUP // quads * tuned.channel_loads_in_flight
    rounds = blocks * pixels // (step * tuned.slabs_per_unit * call.features.compute_units)
    slab = step * min(max(rounds, 1), tuned.most_reduced_items)
    moments = call.empty((images, channels, -(-pixels // slab), 2), "float32")
    call.dispatch(
        CHANNEL_MOMENTS,
        groups=blocks * moments.shape[2],
        workgroup=_WORKGROUP,
        reads={"x": x},
        writes={"moments": moments},
        params={"pixels": pixels, "channels": channels, "slab": slab},
        constants={"QUADS": quads, "AHEAD": tuned.channel_loads_in_flight},
    )
    return moments, slab
