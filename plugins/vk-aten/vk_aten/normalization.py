"""Softmax and the norms. A row that fits in a workgroup's registers takes one dispatch, and a longer row several."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vk_aten.creation import fill
from vk_aten.elementwise import evaluate
from vk_aten.reductions import Combine, moments, reduce, reduced_shape
from vk_aten.shapes import Shape, axes_last, axis_last, power_of_two, require, same_shape
from vk_aten.table import Table
from vkcore.plugin import FLOATS, Bound, Call, Expr, Node, Shader, Tensor, walk

OPS = Table()
NORMALIZE, LAYER_NORM = Shader(__file__, "normalize"), Shader(__file__, "layer_norm")
_SOFTMAX, _LOG_SOFTMAX, _STANDARDIZE = range(3)  # The same numbers are in normalize.comp.
Pair = Sequence[Tensor | None]


def _fits_registers(call: Call, width: int) -> bool:
    tuned = call.features.tuning.rows
    return width <= tuned.most_lanes * tuned.most_held_items


def _normalize_rows(
    call: Call, mode: int, x: Tensor, y: Tensor, width: int, affine: Pair, statistics: Pair, run: int, eps: float
) -> None:
    rows, subgroup, tuned = x.numel // width, call.features.subgroup_size, call.features.tuning.rows
    by_subgroup = width <= tuned.items * subgroup
    lanes = subgroup if by_subgroup else min(power_of_two(-(-width // tuned.items)), tuned.most_lanes)
    items = -(-width // lanes)
    channels = max((tensor.numel for tensor in affine if tensor), default=width)
    call.dispatch(
        NORMALIZE,
        threads=rows * lanes,
        workgroup=tuned.short_row_workgroup if by_subgroup else lanes,
        reads={"x": x, "weight": affine[0], "bias": affine[1]},
        writes={"y": y, "means": statistics[0], "scales": statistics[1]},
        params={"rows": rows, "width": width, "channels": channels, "run": run, "eps": float(eps)},
        constants={
            "MODE": mode,
            "ITEMS": tuned.items if items <= tuned.items else power_of_two(items),
            "BY_SUBGROUP": by_subgroup,
            "BY_COLUMN": run == 1 and channels == width,
        },
        parts=[walk([x, y])],
    )


def _softmax(mode: int, call: Call, x: Tensor, axis: int, half_to_float: bool) -> None:
    x, y = axis_last(x, axis), axis_last(call.output(), axis)
    if _fits_registers(call, x.shape[-1]):
        return _normalize_rows(call, mode, x, y, x.shape[-1], (None, None), (None, None), 1, 0)
    top, total = (call.empty((*x.shape[:-1], 1), "float32") for _ in range(2))
    reduce(call, Combine.MAXIMUM, x, [x.rank - 1], top)
    powers = evaluate(call, lambda x, top: Expr.of("exp", x - top), (x, top), call.empty(x.shape, "float32"))
    reduce(call, Combine.SUM, powers, [x.rank - 1], total)
    if mode == _SOFTMAX:
        evaluate(call, lambda powers, total: powers / total, (powers, total), y)
    else:
        evaluate(call, lambda x, top, total: x - top - Expr.of("log", total), (x, top, total), y)


OPS.add("_softmax", same_shape, partial(_softmax, _SOFTMAX), dtypes=FLOATS)
OPS.add("_log_softmax", same_shape, partial(_softmax, _LOG_SOFTMAX), dtypes=FLOATS)


def _scale(variance: Expr, eps: float) -> Expr:
    return Expr.of("rsqrt", variance + eps)


def _standard_score(x: Expr, mean: Expr, variance: Expr, eps: float, weight: Expr | None, bias: Expr | None) -> Expr:
    y = (x - mean) * _scale(variance, eps)
    y = y * weight if weight else y
    return y + bias if bias else y


def standardize(call: Call, x: Tensor, y: Tensor, axes: Sequence[int], affine: Pair, run: int, eps: float) -> None:
    """Write into `y` the result of giving `x` a mean of 0 and a variance of 1 over `axes`.

    `affine` is a weight and a bias that broadcast to `x`. With `axes` moved last, each of their elements applies to
    `run` consecutive elements of `x`.
    """
    means, scales = (call.output(index) if call.used[index] else None for index in (1, 2))
    width = math.prod(x.shape[axis] for axis in axes)
    if not x.numel:
        for statistic, value in ((means, 0.0), (scales, math.nan)):
            if statistic:
                fill(call, value, statistic)
    elif _fits_registers(call, width):
        dense = [tensor and call.dense(tensor) for tensor in affine]
        _normalize_rows(
            call, _STANDARDIZE, axes_last(x, axes), axes_last(y, axes), width, dense, (means, scales), run, eps
        )
    else:
        variance = call.empty(reduced_shape(x, axes, keepdim=True), "float32")
        mean = moments(call, x, axes, variance)
        evaluate(call, _standard_score, (x, mean, variance, eps, *affine), y)
        if means:
            call.copy(call.reshape(mean, means.shape), means)
        if scales:
            evaluate(call, _scale, (call.reshape(variance, scales.shape), eps), scales)


def require_shape(tensors: Pair, shape: Shape) -> None:
    require(all(x is None or x.shape == shape for x in tensors), f"its parameters must have shape {list(shape)}")


def _layer_norm_shapes(x: Tensor, sizes: Sequence[int], weight: Any, bias: Any, eps: float) -> list[Shape]:
    require(sizes and x.shape[-len(sizes) :] == tuple(sizes), f"{list(x.shape)} does not end in {list(sizes)}")
    require_shape((weight, bias), tuple(sizes))
    return [x.shape, *[x.shape[: -len(sizes)] + (1,) * len(sizes)] * 2]


def _layer_norm_bound(node: Node, bound: Callable[[Any], Bound]) -> Bound:
    if len(node["normalized_shape"]) != 1:
        return Bound()
    scaled = Bound.of_norm(node["input"], node["weight"])
    return scaled + bound(node["bias"]) if node["bias"] else scaled


@OPS.op("native_layer_norm", _layer_norm_shapes, dtypes=FLOATS, bound=_layer_norm_bound)
def _layer_norm(call: Call, x: Tensor, sizes: Sequence[int], weight: Any, bias: Any, eps: float) -> None:
    tuned, subgroup, width = call.features.tuning.rows, call.features.subgroup_size, math.prod(sizes)
    quads = -(-width // (4 * subgroup))
    if not x.is_dense or width % 4 or not 0 < quads <= tuned.most_held_quads or any(call.used[1:]):
        return standardize(call, x, call.output(), range(x.rank - len(sizes), x.rank), (weight, bias), 1, eps)
    call.dispatch(
        LAYER_NORM,
        threads=x.numel // width * subgroup,
        workgroup=tuned.short_row_workgroup,
        reads={"x": call.dense(x), "weight": weight and call.dense(weight), "bias": bias and call.dense(bias)},
        writes={"y": call.output()},
        params={"rows": x.numel // width, "width": width, "eps": float(eps)},
        constants={"QUADS": quads},
    )


def _along_channels(call: Call, x: Tensor, vectors: Pair) -> list[Tensor | None]:
    return [vector and call.reshape(vector, (x.shape[1],) + (1,) * (x.rank - 2)) for vector in vectors]


def _batch_norm_shapes(x: Tensor, weight: Any, bias: Any, *_: Any) -> list[Shape]:
    require_shape((weight, bias), (x.shape[1],))
    return [x.shape, (x.shape[1],), (x.shape[1],)]


@OPS.op("_native_batch_norm_legit.no_stats", _batch_norm_shapes, dtypes=FLOATS)
def _batch_norm(call: Call, x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> None:
    axes = [axis for axis in range(x.rank) if axis != 1]
    run = math.prod(x.shape[axis] for axis in axes)
    standardize(call, x, call.output(), axes, _along_channels(call, x, (weight, bias)), run, eps)


def _frozen_batch_norm_shapes(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *_: Any) -> list[Shape]:
    require_shape((weight, bias, mean, variance), (x.shape[1],))
    return [x.shape, (0,), (0,)]


@OPS.op("_native_batch_norm_legit_no_training", _frozen_batch_norm_shapes, dtypes=FLOATS)
def _frozen_batch_norm(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> None:
    weight, bias, mean, variance = _along_channels(call, x, (weight, bias, mean, variance))
    evaluate(call, _standard_score, (x, mean, variance, eps, weight, bias))
