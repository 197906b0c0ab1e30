"""Convolution over one to three axes. Results are channels-last, which is also how the kernels read their input."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from vk_conv import weights
from vk_conv.geometry import Window, channels_last, per_axis, sizes, three
from vkcore.plugin import FLOATS, Call, Node, OpImpl, Part, ResizeFn, Shader, Tensor, tile

CONVOLUTION = "aten.convolution.default"
TILED, MATRIX, DIRECT = (Shader(__file__, name) for name in ("convolution", "convolution_matrix", "convolution_direct"))
Ints = Sequence[int]


def _shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> tuple[int, ...]:
    if not 3 <= x.rank == weight.rank <= 5 or groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"{list(x.shape)} cannot be convolved with {list(weight.shape)} in {groups} groups")
    inputs, outputs = (weight.shape[0], weight.shape[1] * groups)[:: 1 if transposed else -1]
    if x.shape[1] != inputs or not inputs or (bias is not None and bias.shape != (outputs,)):
        raise ValueError(f"a weight of shape {list(weight.shape)} does not fit its input or its bias")
    axes, source = x.rank - 2, x.shape[2:]
    window = Window.of(axes, weight.shape[2:], stride, padding, dilation)
    if transposed:
        return (x.shape[0], outputs, *window.spread(source, per_axis("output padding", output_padding, axes, 0)))
    return (x.shape[0], outputs, *window.positions(source))


def _convolve(
    layout: str,
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> None:
    """`layout` is the one that `weight` was packed in at load, or "" if it was not."""
    if not layout:
        layout = "direct" if weights.is_direct(weight.shape, transposed, groups) else "tiled"
        weight = weights.pack_on_gpu(call, weight, transposed, groups)
    kernel = weight.shape[:-2] if layout == "direct" else weight.shape[1:-1]
    window, order = Window.of(x.rank - 2, kernel, stride, padding, dilation), channels_last(x.rank)
    own = Part(reads={"weight": weight, "bias": bias and call.dense(bias)}, constants={"TRANSPOSED": bool(transposed)})
    store = call.store_with_epilogue(order)
    parts = [own, store, sizes(x.shape[2:], call.shapes[0][2:]), window.part()]
    if layout == "direct":
        _direct(call, x.permute(order), groups, math.prod(kernel) * x.shape[1] // groups, parts)
        return
    afterwards = call.epilogue if _is_ragged(call.shapes[0][1], groups) else None
    if afterwards:
        sums = call.empty(call.shapes[0], "float32", order)
        store.writes["y"] = sums.permute(order)
    # A weight that precision="fp16" left as float32 may be one that halves cannot hold.
    fits_halves = weight.dtype == "float16" and call.may_halve(x, 0)
    _tiled(call, x.permute(order), window, transposed, groups, fits_halves and bool(call.features.tile_matrix), parts)
    if afterwards:
        call.elementwise(afterwards.steps, [sums, sums, *afterwards.operands], call.output())


def _is_ragged(outputs: int, groups: int) -> bool:
    """Whether some group's outputs do not start on a multiple of four. The epilogue then needs its own dispatch."""
    return groups > 1 and outputs // groups % 4 != 0


def _direct(call: Call, x: Tensor, groups: int, terms: int, parts: list[Part]) -> None:
    images, width, *result = call.shapes[0]
    pixels, inputs, outputs = images * math.prod(result), x.shape[-1] // groups, width // groups
    call.dispatch(
        DIRECT,
        threads=pixels * -(-width // 4),
        reads={"x": call.dense(x)},
        params={"pixels": pixels, "groups": groups},
        constants={
            "GROUP_INPUTS": inputs,
            "GROUP_OUTPUTS": outputs,
            "VECTORS": inputs == outputs == 1 and groups % 4 == 0,
        },
        parts=parts,
        flops=8 * pixels * width * terms,  # without tiles, each term costs two loads too
    )


def _tiled(
    call: Call, x: Tensor, window: Window, transposed: bool, groups: int, on_matrix_units: bool, parts: list[Part]
) -> None:
    images, width, *result = call.shapes[0]
    grouped = call.reshape(x, (*x.shape[:-1], groups, x.shape[-1] // groups))
    x = weights.padded(call, grouped, "float16" if on_matrix_units else x.dtype)
    phases = [
        stride if transposed and dilation == 1 and stride <= size else 1
        for stride, dilation, size in zip(window.stride, window.dilation, result, strict=True)
    ]
    positions, taps = (
        math.prod(-(-size // count) for size, count in zip(whole, phases, strict=True))
        for whole in (result, window.kernel)
    )
    cols, depth, batch = width // groups, taps * x.shape[-1], groups * math.prod(phases)
    tiling = tile(call, images * positions, cols, depth, batch=batch, matrix_units=on_matrix_units)
    constants = three("PHASES", phases, 1) | {
        "GROUPS": groups,
        "POINTWISE": {*window.kernel, *window.stride} == {1}
        and not any(window.padding)
        and x.shape[1:-2] == tuple(result),
        "RAGGED_GROUPS": _is_ragged(width, groups),
    }
    call.dispatch(
        MATRIX if on_matrix_units else TILED,
        groups=tiling.groups,
        workgroup=tiling.workgroup,
        reads={"x": x},
        constants=constants | ({"WIDE": x.shape[-1] % 8 == 0} if on_matrix_units else {}),
        parts=[*parts, tiling.part],
    )


def _packed_by(pack: Callable[..., Any], node: Node) -> str | None:
    """Refuses a node unless `pack` gives the layout that its weight needs."""
    weight, transposed, groups = node["weight"], node["transposed"], node["groups"]
    if not isinstance(transposed, bool) or not isinstance(groups, int):
        return "its weight's layout is not known until the call"
    if transposed:
        wanted = weights.pack_transposed if groups == 1 else None
    else:
        is_direct = groups > 1 and weights.is_direct(weight.shape, False, groups)
        wanted = weights.pack_direct if is_direct else weights.pack_tiled
    return None if wanted is pack else "its weight has another layout"


def impls() -> Iterator[OpImpl]:
    common: dict[str, Any] = {"dtypes": FLOATS, "takes_epilogue": True, "half_args": ("input", "weight", "epilogue")}
    yield OpImpl(CONVOLUTION, partial(_convolve, ""), **common)
    layouts = {weights.pack_tiled: "tiled", weights.pack_transposed: "tiled", weights.pack_direct: "direct"}
    for pack, layout in layouts.items():
        build, accepts = partial(_convolve, layout), partial(_packed_by, pack)
        packs = {"weight": pack}
        yield OpImpl(CONVOLUTION, build, name="packed-weights", accepts=accepts, packs=packs, priority=1, **common)


def resizers() -> Iterator[ResizeFn]:
    yield ResizeFn(CONVOLUTION, _shape)
