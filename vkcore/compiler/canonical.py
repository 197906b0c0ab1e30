"""Brings a traced graph to one spelling, so that patterns and passes need know only that one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from vkcore.program import aten
from vkcore.program.dtypes import FLOATS, NUMPY
from vkcore.program.graph import Dim, Graph, Node, Value, map_values

RESHAPES = frozenset(
    f"aten.{name}"
    for name in (
        "view.default",
        "_unsafe_view.default",
        "unsqueeze.default",
        "squeeze.dim",
        "squeeze.dims",
        "squeeze.default",
    )
)
CAST = "aten._to_copy.default"
# Op -> the argument that it equals whenever its result has that argument's shape and dtype.
_IDENTITIES = dict.fromkeys(RESHAPES | {CAST}, 0) | {
    "aten.alias.default": 0,
    "aten.clone.default": 0,
    "aten.detach.default": 0,
    "aten.lift_fresh_copy.default": 0,
    "aten.expand.default": 0,
    "aten.slice.Tensor": 0,
    "aten.copy.default": 1,
    "aten.slice_scatter.default": 1,
}
_FOLDED_GROWTH = 1 << 16  # elements by which folding may grow a program


def canonicalize(graph: Graph) -> None:
    """Drop identities, turn splits into slices, merge repeated nodes, and evaluate those with constant inputs."""
    graph.remove_dead()
    for node in graph.find("aten.split_with_sizes.default"):
        _split_into_slices(graph, node)
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        if node not in graph or not node.outputs or _is_random(node):
            continue
        twin = seen.setdefault(_key(node), node)
        same = _identity(node)
        if replacements := [same] if same else twin.outputs if twin is not node else _fold(node):
            for old, new in zip(node.outputs, replacements, strict=True):
                graph.replace(old, new)
            if twin is node:
                del seen[_key(node)]
    graph.remove_dead()


def _key(node: Node) -> Any:
    def part(arg: Any) -> Any:
        # By repr, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return arg if isinstance(arg, Value) else tuple(map(part, arg)) if isinstance(arg, tuple) else repr(arg)

    return node.op, part((node.args, node.norm, node.epilogue)), tuple(value.dtype for value in node.outputs)


def _is_random(node: Node) -> bool:
    op = aten.lookup(node.op)
    if op is None or torch.Tag.nondeterministic_seeded not in op.tags:
        return op is not None and op.namespace not in ("aten", "prims") and not node.inputs
    return not any(
        item.name == "dropout_p" and arg == 0 for item, arg in zip(aten.parameters(op), node.args, strict=True)
    )


def _identity(node: Node) -> Value | None:
    args = node.args
    is_identity = node.op in _IDENTITIES
    if node.op == "aten.permute.default":
        is_identity = [axis % len(args[1]) for axis in args[1]] == list(range(len(args[1])))
    elif node.op in ("aten.mul.Tensor", "aten.div.Tensor", "aten.mul.Scalar", "aten.div.Scalar"):
        is_identity = type(args[1]) in (int, float) and args[1] == 1
    source = args[_IDENTITIES.get(node.op, 0)] if is_identity else None
    if (
        isinstance(source, Value)
        and not source.is_scalar
        and (source.shape, source.dtype) == (node.output.shape, node.output.dtype)
    ):
        return source
    return None


def _split_into_slices(graph: Graph, node: Node) -> None:
    source, lengths, axis = node.args
    if all(type(length) is int for length in lengths):
        start = 0
        for value, length in zip(node.outputs, lengths, strict=True):
            graph.replace(value, graph.add("aten.slice.Tensor", (source, axis, start, start + length, 1), value.like()))
            start += length
        graph.remove(node)


def _fold(node: Node) -> list[Value] | None:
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
        # Widening is exact, so the narrow data can stand for it: a checkpoint is never held twice over.
        return [Value("float32", inputs[0].shape, inputs[0].name, inputs[0].data)]
    count = sum(math.prod(value.shape) for value in node.outputs)  # type: ignore[arg-type, misc]
    op = aten.lookup(node.op)
    if count > sum(value.data.size for value in inputs if value.data is not None) + _FOLDED_GROWTH or aten.impurity(op):
        return None
    try:
        results = aten.run(op, map_values(node.args, lambda value: np.asarray(value.data, NUMPY[value.dtype])))
    except (RuntimeError, IndexError, ValueError, TypeError):
        return None  # it fails when the model is called, as it would in PyTorch
    if node.op.startswith("aten.empty"):
        results = [np.zeros_like(result) for result in results]  # so that a model always compiles to the same bytes
    name = inputs[0].name if inputs else node.output.name
    return [Value.constant(result, name) for result in results]
