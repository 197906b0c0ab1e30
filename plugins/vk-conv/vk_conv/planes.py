"""The arguments of planes.glsl, for ops that treat each channel of each image alike."""

from collections.abc import Sequence

from vk_conv.geometry import channels_last, sizes, three
from vkcore.plugin import Part, Tensor


def spatial_size(x: Tensor, axes: int, *, needs_batch: bool = False) -> tuple[int, ...]:
    if x.rank not in (axes + 2, axes + 1 + needs_batch) or 0 in x.shape[-axes:]:
        raise ValueError(f"shape {list(x.shape)} is not that of images with {axes} axes")
    return x.shape[-axes:]


def order_like(x: Tensor, axes: int) -> Sequence[int] | None:
    """The result's order of axes: channels-last if `x` is, so that neighbouring threads read neighbouring elements."""
    return channels_last(x.rank) if x.rank == axes + 2 and x.shape[1] > 1 and x.strides[1] == 1 else None


def planes(x: Tensor, y: Tensor, axes: int) -> Part:
    """The arguments for reading `x` and writing `y`, which is dense or channels-last. The batch axis is optional."""
    x = x.broadcast_to((1, *x.shape)) if x.rank == axes + 1 else x
    part = sizes(x.shape[2:], y.shape[-axes:])
    part.reads["x"], part.writes["y"] = x, y
    part.params |= {"count": y.numel, "channels": x.shape[1], "image_step": x.strides[0], "channel_step": x.strides[1]}
    part.params |= three("step", x.strides[2:], 0)
    part.constants["CHANNELS_LAST"] = not y.is_dense
    return part
