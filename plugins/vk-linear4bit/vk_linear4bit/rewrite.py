"""The pass that gives linear and embedding layers 4-bit weights when a model is compiled with quantize="int4"."""

from typing import Any

import numpy as np

from vk_linear4bit.packing import check_group_size, quantize
from vkcore.plugin import DEQUANTIZE, FLOATS, Graph, Node, PackedWeight, PassContext, Value, VkcoreError, WeightFormat

_LAYERS = ("aten.linear.default", "aten.embedding.default")


def quantize_layers(graph: Graph, context: PassContext) -> int:
    mode, group_size = context.options["quantize"], context.options["group_size"]
    if mode not in (None, "none", "int4"):
        raise VkcoreError(f"quantize must be 'int4' or None, not {mode!r}.")
    check_group_size(group_size)
    if mode != "int4":
        return 0
    done: dict[Any, Value] = {}  # Keyed by address, so that a tied weight is stored once.
    layers = graph.find(*_LAYERS)
    count = 0
    for node in layers:
        weight = node["weight"]
        if weight.made_by(DEQUANTIZE):
            continue
        if reason := _unfit(weight, group_size) or _replace(graph, context, node, weight, done):
            context.note(f"{weight.name} stays float: {reason}.")
        else:
            count += 1
    if not layers:
        context.note("Nothing was quantized: the graph has no linear or embedding layer.")
    return count


def _unfit(weight: Value, group_size: int) -> str | None:
    if weight.data is None or weight.mutable:
        return "it is not a constant"
    if weight.dtype not in FLOATS or weight.rank != 2 or weight.data.size == 0:
        return f"it is {weight.dtype}{list(weight.shape)}, not a float matrix"
    if weight.data.shape[1] % group_size:
        return f"its {weight.shape[1]} columns are not whole groups of {group_size}"
    return None


def _replace(graph: Graph, context: PassContext, node: Node, weight: Value, done: dict[Any, Any]) -> str | None:
    data = weight.data
    assert data is not None
    key = data.ctypes.data, data.shape, data.strides, data.dtype
    if key not in done:
        packed, scales = quantize(data, context.options["group_size"])
        if not np.isfinite(scales).all():
            return "it has elements that are not finite, or too large for float16 scales"
        format = WeightFormat(4, context.options["group_size"], zero=8)
        done[key] = PackedWeight(format, packed, scales.view(np.uint8)).add_to(graph, weight.name)
    graph.edit(node, args={"weight": done[key]})
    return None
