"""The kernel of col2im, which sums overlapping blocks into an image. `torch.nn.Fold` uses it."""

import math
from collections.abc import Iterator, Sequence

from vk_conv.geometry import Window, per_axis
from vk_conv.planes import planes
from vkcore.plugin import FLOATS, Call, Node, OpImpl, ResizeFn, Shader, Tensor, tuning

COL2IM = "aten.col2im.default"
SHADER = Shader(__file__, "col2im")
Ints = Sequence[int]


def _shape(x: Tensor, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> tuple[int, ...]:
    window, size = Window.of(2, kernel, stride, padding, dilation), per_axis("output size", size, 2, 1)
    taps = math.prod(window.kernel)
    if x.rank not in (2, 3) or x.shape[-2] % taps or x.shape[-1] != math.prod(window.positions(size)):
        raise ValueError(f"shape {list(x.shape)} does not hold the blocks of {window} over {list(size)}")
    return (*x.shape[:-2], x.shape[-2] // taps, *size)


def _sum_blocks(call: Call, x: Tensor, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> None:
    window, y = Window.of(2, kernel, stride, padding, dilation), call.output()
    blocks = window.positions(y.shape[-2:])
    x = call.reshape(x, (*y.shape[:-2], math.prod(window.kernel), *blocks))
    at_first_tap = x.strided((*y.shape[:-2], *blocks), (*x.strides[:-3], *x.strides[-2:]))
    call.dispatch(
        SHADER,
        threads=y.numel,
        reads={"x": x},
        params={"tap_step": x.strides[-3]},
        parts=[planes(at_first_tap, y, 2), window.part()],
    )


def _has_short_loop(node: Node) -> str | None:
    is_short = math.prod(per_axis("kernel size", node["kernel_size"], 2, 1)) <= tuning.LONGEST_LOOP
    return None if is_short else f"its kernel has over {tuning.LONGEST_LOOP} elements"


def impls() -> Iterator[OpImpl]:
    yield OpImpl(COL2IM, _sum_blocks, dtypes=FLOATS, accepts=_has_short_loop)


def resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(COL2IM, _shape)
