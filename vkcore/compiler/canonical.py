"""Simplifies a traced graph to one standard form, which is the only form that patterns and passes must know."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from vkcore.program import aten
from vkcore.program.dtypes import FLOATS, ITEMSIZE, NUMPY
from vkcore.program.graph import Dim, Graph, Node, Value, map_values
from vkcore.program.op_names import ATEN_RESHAPES, CAST

# Each of these ops equals the named argument whenever its result has that argument's shape and dtype.
_IDENTITIES = {
    CAST: "self",
    "aten.alias.default": "self",
    "aten.clone.default": "self",
    "aten.detach.default": "self",
    "aten.lift_fresh_copy.default": "self",
    "aten.expand.default": "self",
    "aten.slice.Tensor": "self",
    "aten.copy.default": "src",
    "aten.slice_scatter.default": "src",
}
_FOLDED_GROWTH = 1 << 16  # A node is evaluated early only if that adds at most this many elements to the program.
_LONGEST_TABLE = 1024  # The bytes of 256 floats. A longer vector of bytes may be a matrix that is stored flat.
_BIT_OPS = ("aten.bitwise_", "aten.__and__", "aten.__lshift__", "aten.__rshift__")


def canonicalize(graph: Graph, reshapes: frozenset[str] = ATEN_RESHAPES, *, keep_codes: bool = False) -> None:
    """Drop identities, turn splits into slices, merge repeated nodes, and evaluate those with constant inputs.

    With `keep_codes`, constant integers are not widened or unpacked, so that a pass can see a quantized weight.
    """
    graph.remove_dead()
    for node in graph.find("aten.split_with_sizes.default"):
        _split_into_slices(graph, node)
    seen: dict[Any, Node] = {}
    numbers: dict[Any, Any] = {}
    for node in graph.nodes:
        if node not in graph or not node.outputs or _is_random(node):
            continue
        twin = seen.setdefault(_key(node), node)
        same = _unchanged_input(node, reshapes)
        replacements = [same] if same else twin.outputs if twin is not node else None
        if replacements := replacements or (None if keep_codes and widens_codes(node) else _fold(node)):
            if not node.inputs and all(value.rank == 0 for value in replacements):
                # Equal numbers become one constant, so that the nodes that read them can be merged too.
                replacements = numbers.setdefault(_key(node), replacements)
            for old, new in zip(node.outputs, replacements, strict=True):
                graph.replace(old, new)
            if twin is node:
                del seen[_key(node)]
    graph.remove_dead()


def widens_codes(node: Node) -> bool:
    """Whether the node makes wider numbers from a constant matrix of bytes, or unpacks one of wider integers."""
    if node.op.startswith(_BIT_OPS) or (node.op == CAST and node.output.dtype in FLOATS):
        words = ("int16", "int32") if node.op == CAST else ("int16", "int32", "int64")
        if any(value.is_constant and value.dtype in words and value.rank > 1 for value in node.inputs):
            return True
    return any(map(_may_be_codes, node.inputs)) and any(ITEMSIZE.get(value.dtype, 1) > 1 for value in node.outputs)


def _may_be_codes(value: Value) -> bool:
    if value.data is None or value.mutable or ITEMSIZE[value.dtype] != 1 or value.dtype == "bool":
        return False
    return value.rank > 1 or value.data.size > _LONGEST_TABLE


def _key(node: Node) -> Any:
    """Two nodes with equal keys compute the same results."""

    def part(arg: Any) -> Any:
        # Literals are compared by repr, since Python counts 1, 1.0 and True as equal, and 0.0 and -0.0 too.
        return arg if isinstance(arg, Value) else tuple(map(part, arg)) if isinstance(arg, tuple) else repr(arg)

    return node.op, part((node.args, node.norm, node.epilogue)), tuple(value.dtype for value in node.outputs)


def _is_random(node: Node) -> bool:
    op = aten.lookup(node.op)
    if op is None or torch.Tag.nondeterministic_seeded not in op.tags:
        return op is not None and op.namespace not in ("aten", "prims") and not node.inputs
    return not any(
        item.name == "dropout_p" and arg == 0 for item, arg in zip(aten.parameters(op), node.args, strict=True)
    )


def _unchanged_input(node: Node, reshapes: frozenset[str]) -> Value | None:
    """The argument that the node's result equals, if the node does nothing."""
    source = None
    if node.op in reshapes:
        source = node.source
    elif node.op in _IDENTITIES:
        source = node[_IDENTITIES[node.op]]
    elif node.op == "aten.cat.default":  # If one tensor has the result's shape, any others are empty.
        source = next((item for item in node["tensors"] if item.shape == node.output.shape), None)
    elif node.op == "aten.permute.default":
        order = node["dims"]
        source = node["self"] if [axis % len(order) for axis in order] == list(range(len(order))) else None
    elif node.op in ("aten.mul.Tensor", "aten.div.Tensor", "aten.mul.Scalar", "aten.div.Scalar"):
        source = node["self"] if type(node["other"]) in (int, float) and node["other"] == 1 else None
    if (
        isinstance(source, Value)
        and not source.is_scalar
        and (source.shape, source.dtype) == (node.output.shape, node.output.dtype)
    ):
        return source
    return None


def _split_into_slices(graph: Graph, node: Node) -> None:
    source, lengths, axis = node["self"], node["split_sizes"], node["dim"]
    if all(type(length) is int for length in lengths):
        start = 0
        for value, length in zip(node.outputs, lengths, strict=True):
            args = {"self": source, "dim": axis, "start": start, "end": start + length, "step": 1}
            graph.replace(value, graph.add("aten.slice.Tensor", args, value.like()))
            start += length
        graph.remove(node)


def _fold(node: Node) -> list[Value] | None:
    """The node's results as constants, if its inputs are constants and it is safe to evaluate now."""
    inputs = node.inputs
    if not node.op.startswith(("aten.", "prims.")) or not all(value.is_constant for value in inputs):
        return None
    if (
        node.norm
        or node.epilogue
        or any(value.is_scalar or any(isinstance(dim, Dim) for dim in value.shape) for value in node.outputs)
    ):
        return None
    if node.op == CAST and inputs[0].dtype in FLOATS and node.output.dtype == "float32":
        # Widening is exact, so the result can share the narrow data, and a checkpoint is not held twice in memory.
        return [Value("float32", inputs[0].shape, inputs[0].name, inputs[0].data)]
    count = sum(math.prod(value.shape) for value in node.outputs)  # type: ignore[arg-type, misc]
    op = aten.lookup(node.op)
    if count > sum(value.data.size for value in inputs if value.data is not None) + _FOLDED_GROWTH or aten.impurity(op):
        return None
    try:
        results = aten.run(op, map_values(node.args, lambda value: np.asarray(value.data, NUMPY[value.dtype])))
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None  # The node stays, and fails when the model is called, as it would in PyTorch.
    if node.op.startswith("aten.empty"):
        # Uninitialised memory would make the same model compile to different bytes each time.
        results = [np.zeros_like(result) for result in results]
    name = inputs[0].name if inputs else node.output.name
    return [Value.constant(result, name) for result in results]
