"""The kernel of vk.rope, which turns the first `rotated` elements of x's last axis, pair by pair."""

from collections.abc import Callable
from typing import Any

from vkcore.plugin import Bound, Call, Node, Shader, Tensor, walk

ROPE = "vk.rope"
SHADER = Shader(__file__, "rope")


def rope_shape(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotated: int) -> tuple[int, ...]:
    if rotated % 2 or not 0 < rotated <= x.shape[-1] or not cos.shape[-1] == sin.shape[-1] in (rotated, rotated // 2):
        raise ValueError(f"tables of shape {list(cos.shape)} cannot rotate {rotated} elements of {list(x.shape)}")
    return x.shape


def rope_bound(node: Node, bound: Callable[[Any], Bound]) -> Bound:
    return Bound(bound(node["x"]).peak) * Bound(max(bound(node["cos"]).peak + bound(node["sin"]).peak, 1))


def build_rope(call: Call, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, rotated: int) -> None:
    # The result keeps x's layout, because the heads are usually a transposed view that is transposed back later.
    order = [*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1]
    cos, sin = (table.broadcast_to((*x.shape[:-1], table.shape[-1])) for table in (cos, sin))
    y = call.output(order=order)
    call.dispatch(
        SHADER,
        threads=x.numel,
        reads={"x": x, "cosines": cos, "sines": sin},
        writes={"y": y},
        params={
            "count": x.numel,
            "width": x.shape[-1],
            "rotated": rotated,
            "x_step": x.strides[-1],
            "cos_step": cos.strides[-1],
            "sin_step": sin.strides[-1],
        },
        constants={"INTERLEAVED": bool(interleaved), "SHARED_ANGLES": cos.shape[-1] < rotated},
        parts=[walk([tensor.permute(order).narrow(-1, 0, 1) for tensor in (x, cos, sin, y)])],
    )
