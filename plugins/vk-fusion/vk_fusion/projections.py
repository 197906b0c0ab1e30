"""Merges projections of the same input, such as Q, K and V, into one wider projection and slices of its result."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from vkcore.plugin import Graph, Node, PassContext, Value, VkcoreError

SLICE = "aten.slice.Tensor"


def feature_args(node: Node, context: PassContext) -> Collection[int]:
    """The positions of a projection's weight and bias, or none unless they are constants that only this node uses."""
    impl = context.impl(node)
    if not impl or not impl.feature_args or node.epilogue or len(node.outputs) != 1 or not node.output.rank:
        return ()
    given = [node.args[at] for at in impl.feature_args if node.args[at] is not None]
    is_own = all(
        arg.is_constant and len(arg.users) == 1 and arg.rank and arg.shape[0] == node.output.shape[-1] for arg in given
    )
    return impl.feature_args if is_own and node.source.shape[:-1] == node.output.shape[:-1] else ()


def _bias_position(node: Node, positions: Collection[int]) -> int | None:
    """Where its argument `bias` is, if that has the result's dtype or is absent. An absent one is the same as zeros."""
    try:
        bias = node["bias"]
    except VkcoreError:  # The op has no such argument, or no names at all.
        return None
    at = list(node.named).index("bias")
    is_plain = at in positions and (bias is None or (bias.rank == 1 and bias.dtype == node.output.dtype))
    return at if is_plain else None


def merge_projections(graph: Graph, context: PassContext) -> int:
    families: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if positions := feature_args(node, context):
            kinds = tuple(
                (arg.dtype, arg.data.dtype, arg.shape[1:]) if at in positions and arg is not None else arg
                for at, arg in enumerate(node.args)
                if at != _bias_position(node, positions)
            )
            families[node.op, tuple(positions), kinds, node.norm, node.output.dtype].append(node)
    count = 0
    while families:  # Popping each family frees its old weights as soon as it is merged.
        (_, positions, *_), nodes = families.popitem()
        count += len(nodes) > 1 and _merge(graph, context, nodes, positions)
    return count


def _columns(x: Value, start: int, width: Any) -> dict[str, Any]:
    """The arguments of the slice x[..., start : start + width]."""
    return {"self": x, "dim": -1, "start": start, "end": start + width, "step": 1}


def _merge(graph: Graph, context: PassContext, nodes: list[Node], positions: Collection[int]) -> bool:
    first = nodes[0]
    widths = [node.output.shape[-1] for node in nodes]
    whole = first.output.like(shape=(*first.output.shape[:-1], sum(widths)))  # type: ignore[arg-type]
    if not context.impl(Node(SLICE, _columns(whole, 0, widths[0]), first.outputs)):
        return False
    args = list(first.args)
    for at in positions:
        parts = [node.args[at] for node in nodes]
        if given := next(filter(None, parts), None):
            rows = [
                part.data if part else np.zeros_like(given.data, shape=width)  # type: ignore[arg-type]
                for part, width in zip(parts, widths, strict=True)
            ]
            args[at] = Value.constant(np.concatenate(rows), f"{given.name}+{len(nodes) - 1}", given.dtype)
    merged = first.copy(args=tuple(args), outputs=(whole,), scope=first.scope.rpartition(".")[0])
    if not context.impl(merged):
        return False
    graph.insert(merged)
    start: Any = 0
    for node, width in zip(nodes, widths, strict=True):
        graph.edit(node, op=SLICE, args=_columns(whole, start, width), norm=None)
        start += width
    return True
