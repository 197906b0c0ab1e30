"""Merges connected elementwise ops into one op, vk.elementwise, which evaluates a formula."""

from typing import Any, NamedTuple

import numpy as np

from vkcore.plugin import FLOATS, Call, Expr, Graph, Node, PassContext, Tensor, Value, fits, map_values

ELEMENTWISE = "vk.elementwise"


class Formula(NamedTuple):
    steps: tuple[Any, ...]
    inputs: tuple[Value, ...]


def elementwise_shape(steps: tuple[Any, ...], inputs: tuple[Tensor, ...]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape for x in inputs))


def build_elementwise(call: Call, steps: tuple[Any, ...], inputs: tuple[Tensor, ...]) -> Tensor:
    return call.elementwise(steps, inputs)


def formula_of(node: Node, context: PassContext) -> Formula | None:
    """What an elementwise node computes, or None if its implementation gives no formula."""
    if node.op == ELEMENTWISE:
        return Formula(node["steps"], node["inputs"])
    impl, inputs = context.impl(node), tuple(dict.fromkeys(node.inputs))
    if not impl or not impl.formula or not inputs or any(value.is_scalar for value in inputs):
        return None
    if node.output.dtype not in FLOATS | {"bool"} or not _spans(inputs, node.output):
        return None
    leaves = {value: Expr.input(index) for index, value in enumerate(inputs)}
    expr = impl.formula(node, *map_values(node.args, leaves.__getitem__))
    return None if expr is None else Formula(expr.rounded(node.output.dtype).steps(), inputs)


def _spans(inputs: tuple[Value, ...], output: Value) -> bool:
    """Whether broadcasting the inputs gives the output's shape."""
    return max(value.rank for value in inputs) == output.rank and all(
        any(value.rank >= back and value.shape[-back] == output.shape[-back] for value in inputs)
        for back in range(1, output.rank + 1)
    )


def fuse_chains(graph: Graph, context: PassContext) -> int:
    nodes = graph.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    formulas = {node: formula for node in nodes if (formula := formula_of(node, context))}
    count = 0
    for root in reversed(formulas):
        if root not in graph:
            continue
        group, formula = {root}, formulas[root]
        refused: set[Node] = set()
        # Take the latest candidate first. All of its readers that can join the group have then already joined.
        while candidates := {v.producer for v in formula.inputs if v.producer and v.producer in formulas} - refused:
            node = max(candidates, key=numbers.__getitem__)
            value = node.output
            is_private = value.users.keys() <= group and not graph.leaves(value)
            # A result of a smaller shape is not merged, as it would be computed wherever it is broadcast.
            merged = (
                _inline(formula, value, formulas[node]) if is_private and value.shape == root.output.shape else None
            )
            if merged and fits(merged.steps, len(merged.inputs)):
                group, formula = group | {node}, merged
            else:
                refused.add(node)
        if len(group) > 1 and not context.refusal(Node(ELEMENTWISE, formula._asdict(), root.outputs)):
            graph.edit(root, op=ELEMENTWISE, args=formula._asdict())
            for node in sorted(group - {root}, key=numbers.__getitem__, reverse=True):
                graph.remove(node)
            count += 1
    return count


def _inline(outer: Formula, value: Value, inner: Formula) -> Formula:
    """`outer` with its input `value` replaced by the formula `inner` that computes it."""
    inputs = tuple(dict.fromkeys(item for item in (*outer.inputs, *inner.inputs) if item is not value))
    leaves = {item: Expr.input(index) for index, item in enumerate(inputs)}
    leaves[value] = Expr.from_steps(inner.steps, [leaves[item] for item in inner.inputs])
    return Formula(Expr.from_steps(outer.steps, [leaves[item] for item in outer.inputs]).steps(), inputs)
