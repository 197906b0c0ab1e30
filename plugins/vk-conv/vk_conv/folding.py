"""Folds batch norm, and any other constant scale and shift for each channel, into the convolution before it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vk_conv.convolution import CONVOLUTION
from vkcore.plugin import FLOATS, Graph, Node, Pass, PassContext, Value

_ADD, _SUB, _MUL, _DIV = (f"aten.{name}.Tensor" for name in ("add", "sub", "mul", "div"))
_CAST, _BATCH_NORM = "aten._to_copy.default", "aten._native_batch_norm_legit_no_training.default"
# In float16, the largest folded weight must lie in this range. Otherwise it would overflow, or the rest underflow.
_HALF_RANGE = 2.0**-10, 65504.0


class _Affine(NamedTuple):
    """Says that `value` equals the convolution without its bias, times `scale`, plus `shift`."""

    value: Value
    scale: np.ndarray
    shift: np.ndarray


def fold_into_convolutions(graph: Graph, context: PassContext) -> int:
    count = 0
    for node in graph.find(CONVOLUTION):
        weight, bias = node["weight"], node["bias"]
        if weight.dtype not in FLOATS or not all(value.is_constant for value in (weight, bias) if value):
            continue
        with np.errstate(all="ignore"):
            affine = _longest_affine(graph, node)
            if affine is None:
                continue
            scale = affine.scale.astype(np.float32)
            scaled = _scaled(weight.data.astype(np.float32), scale, node["transposed"], node["groups"])
            shift = affine.shift.astype(np.float32)
        least, most = _HALF_RANGE if weight.dtype == "float16" or context.precision == "fp16" else (1e-30, 1e30)
        if least <= np.abs(scaled).max(initial=0) <= most and np.abs(shift).max() <= most:
            stored = np.float32 if weight.dtype == "float32" else weight.data.dtype
            weight, bias = [Value.constant(data.astype(stored, copy=False), weight.name) for data in (scaled, shift)]
            result = graph.add(CONVOLUTION, node.named | {"weight": weight, "bias": bias}, affine.value.like())
            graph.replace(affine.value, result)
            assert result.producer is not None
            result.producer.scope = node.scope
            count += 1
    return count


def _longest_affine(graph: Graph, node: Node) -> _Affine | None:
    """The last value after the convolution `node` that is still its result with each channel scaled and shifted."""
    channels, bias = node.output.shape[1], node["bias"]
    assert isinstance(channels, int)
    affine = _Affine(node.output, np.ones(channels), bias.data.astype(np.float64) if bias else np.zeros(channels))
    longest = None
    while (user := graph.sole_user(affine.value)) and (further := _through(user, affine, node.output.dtype)):
        affine = further
        if affine.value.dtype == node.output.dtype:
            longest = affine
    return longest


def _through(node: Node, affine: _Affine, dtype: str) -> _Affine | None:
    """`affine` extended through `node`, or None. The node may compute in the convolution's `dtype` or in float32."""
    value, scale, shift = affine
    if node.op == _BATCH_NORM:
        return _through_batch_norm(node, affine)
    if node.op not in (_ADD, _SUB, _MUL, _DIV, _CAST) or node.output.shape != value.shape:
        return None
    if node.output.dtype not in (dtype, "float32"):
        return None
    if node.op == _CAST:
        return _Affine(node.output, scale, shift)
    first, second = node["self"], node["other"]
    if second is value and node.op in (_ADD, _MUL):
        first, second = second, first
    term = _per_channel(second, value.rank)
    if first is not value or term is None or node.named.get("alpha", 1) != 1:
        return None
    if node.op in (_ADD, _SUB):
        return _Affine(node.output, scale, shift + term if node.op == _ADD else shift - term)
    factor = term if node.op == _MUL else 1 / term
    return _Affine(node.output, scale * factor, shift * factor)


def _through_batch_norm(node: Node, affine: _Affine) -> _Affine | None:
    vectors = [node[name] for name in ("weight", "bias", "running_mean", "running_var")]
    if node["input"] is not affine.value or not all(vector.is_constant for vector in vectors if vector):
        return None
    weight, bias, mean, variance = (
        vector.data.astype(np.float64) if vector else absent
        for vector, absent in zip(vectors, (1.0, 0.0, 0.0, 1.0), strict=True)
    )
    factor = weight / np.sqrt(variance + node["eps"])
    return _Affine(node.output, affine.scale * factor, (affine.shift - mean) * factor + bias)


def _per_channel(operand: Value | float, rank: int) -> np.ndarray | None:
    if not isinstance(operand, Value):
        return np.array([operand], np.float64)
    shape = (1,) * (rank - operand.rank) + operand.shape
    if operand.data is None or not operand.is_constant or {shape[0], *shape[2:]} != {1}:
        return None
    return operand.data.astype(np.float64).reshape(-1)


def _scaled(weight: np.ndarray, scale: np.ndarray, transposed: bool, groups: int) -> np.ndarray:
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], int(np.prod(weight.shape[2:])))
    factors = scale.reshape(groups, 1, -1, 1) if transposed else scale.reshape(groups, -1, 1, 1)
    return (grouped * factors).reshape(weight.shape)


def passes() -> Iterator[Pass]:
    yield Pass("fold-batch-norm", fold_into_convolutions, phase="simplify")
