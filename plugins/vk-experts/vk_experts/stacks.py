"""Recognizes a stack of the experts' matrices, and makes it the one matrix that the ops read."""

from typing import Any, NamedTuple

import numpy as np

from vk_experts.ops import BLOCK, LINEAR, PACKED_LINEAR
from vkcore.plugin import DEQUANTIZE, FLOATS, Graph, Node, PackedWeight, PassContext, Trait, Value

_PERMUTE, _CAST, _PAD = "aten.permute.default", "aten._to_copy.default", "aten.constant_pad_nd.default"


class Stack(NamedTuple):
    """A constant or a packed weight, seen as [experts, cols, depth]."""

    source: Value
    shape: tuple[Any, ...]
    is_turned: bool  # The source is a constant that lies as [experts, depth, cols].


def turned_source(value: Value) -> Value | None:
    """The stack that `value` is made of by transposing each matrix."""
    node = value.made_by(_PERMUTE)
    return node.source if node and value.rank == 3 and [axis % 3 for axis in node["dims"]] == [0, 2, 1] else None


def stack_of(value: Value, is_turned: bool, context: PassContext) -> Stack | None:
    """`value` is [experts, depth, cols] if `is_turned`, and otherwise [experts, cols, depth]."""
    if value.rank != 3 or value.dtype not in FLOATS or not all(isinstance(size, int) and size for size in value.shape):
        return None
    shape = (value.shape[0], *value.shape[:0:-1]) if is_turned else value.shape
    value = _before_casts(value)
    while source := turned_source(value):
        value, is_turned = _before_casts(source), not is_turned
    if value.is_constant:
        return Stack(value, shape, is_turned)
    view = value.made_by(*context.ops_with(Trait.RESHAPE))
    matrix = _before_casts(view.source) if view and not is_turned else None
    return (
        Stack(matrix, shape, False) if matrix and matrix.made_by(DEQUANTIZE) and matrix.shape[1] == shape[2] else None
    )


def _before_casts(value: Value) -> Value:
    """A model in half precision rounds its packed weights. Using them unrounded is only more exact."""
    while (cast := value.made_by(_CAST)) and cast.source.dtype in FLOATS:
        value = cast.source
    return value


def add_product(
    graph: Graph, context: PassContext, x: Value, chosen: Value, stack: Stack, shares: Value | None = None
) -> Value | None:
    """Adds the product of each row of `x` with its chosen matrix, unless no kernel would take it."""
    experts, cols, depth = stack.shape
    if padding := -depth % BLOCK:
        x = graph.add(
            _PAD, {"self": x, "pad": (0, padding), "value": 0}, x.like(shape=(*x.shape[:-1], depth + padding))
        )
    args = {"input": x, "chosen": chosen, "weight": _matrix(stack, context), "bias": None, "shares": shares}
    args |= {"experts": experts, "summed": 1, "halves": False}  # type: ignore[dict-item]
    node = Node(LINEAR, args, (x.like(shape=(*chosen.shape, cols)),))
    return graph.insert(node).output if context.impl(node) else None


def _matrix(stack: Stack, context: PassContext) -> Value:
    """The rows of all the experts, padded to whole blocks. A stack that lies that way already is not copied."""
    source, (experts, cols, depth) = stack.source, stack.shape
    if source.data is None:
        return source
    data = source.data.swapaxes(1, 2) if stack.is_turned else source.data
    made = context.memo.setdefault("find-experts", {})  # Holding the source keeps its address from being reused.
    key = data.ctypes.data, data.shape, data.strides, data.dtype
    if key not in made:
        rows = np.pad(data, [(0, 0), (0, 0), (0, -depth % BLOCK)]) if depth % BLOCK else data
        made[key] = data, Value.constant(np.ascontiguousarray(rows).reshape(experts * cols, -1)).data
    return Value(source.dtype, made[key][1].shape, source.name, made[key][1])


def read_packed(graph: Graph, context: PassContext) -> int:
    """Makes each product whose weight is packed read it as it is stored."""
    count = 0
    for node in graph.find(LINEAR):
        matrix = node["weight"].made_by(DEQUANTIZE)
        if not matrix or not (weight := PackedWeight.of_node(matrix)):
            continue
        if (context.precision == "fp16" or node["input"].dtype == "float16") and not weight.fits_half():
            context.note(f"{matrix.output.name} may not fit float16, so it is unpacked to float32 on each call.")
            continue
        args = {"weight": matrix["codes"]} | {name: matrix[name] for name in ("scales", "table", "format")}
        graph.edit(node, op=PACKED_LINEAR, args=args)
        count += 1
    return count
