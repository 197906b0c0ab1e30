"""Replaces the ops around a router's top-k with one op. Whatever it does not recognize stays as it is, outside it."""

from typing import Any

import numpy as np

from vk_experts.ops import LINEAR, PACKED_LINEAR
from vk_experts.route import ROUTE, Routing
from vkcore.plugin import Graph, Node, PassContext, Trait, Value

_TOP_K, _SOFTMAX, _SUM = "aten.topk.default", "aten._softmax.default", "aten.sum.dim_IntList"
_ADD, _DIV, _MUL = "aten.add.Tensor", "aten.div.Tensor", "aten.mul.Tensor"


def fuse_routers(graph: Graph, context: PassContext) -> int:
    if not graph.find(LINEAR, PACKED_LINEAR):
        return 0
    count = 0
    for top in reversed(graph.find(_TOP_K)):  # The choice of experts comes after that of groups, and includes it.
        if top not in graph or top.source.rank != 2 or not _takes_best(top):
            continue
        routing, scores = _scoring(top, context.ops_with(Trait.RESHAPE))
        weights, chosen = top.outputs
        gather = next((user for user in chosen.users if _gathers(user, scores)), None)
        if gather and not weights.users and not graph.leaves(weights):
            routing, weights = routing._replace(weighs_by_score=True), gather.output
        routing, weights = _finishing(graph, routing, weights)
        node = Node(ROUTE, tuple(routing), (weights.like(), chosen.like()), scope=top.scope)
        if context.impl(node):
            graph.insert(node)
            graph.replace(weights, node.outputs[0])
            graph.replace(chosen, node.outputs[1])
            graph.remove(weights.producer or top)
            count += 1
    return count


def _is_last(axis: Any, value: Value) -> bool:
    return axis in (-1, value.rank - 1, (-1,), (value.rank - 1,))


def _takes_best(top: Node | None) -> bool:
    return bool(top and top["largest"] and isinstance(top["k"], int) and _is_last(top["dim"], top.source))


def _gathers(node: Node, scores: Value) -> bool:
    return node.op == "aten.gather.default" and node.source is scores and _is_last(node["dim"], scores)


def _number(arg: Any) -> float | None:
    if isinstance(arg, Value):
        return float(np.asarray(arg.data)) if arg.is_constant and not arg.rank else None
    return float(arg)


def _scoring(top: Node, reshapes: frozenset[str]) -> tuple[Routing, Value]:
    """What leads up to the top-k, and the scores as they are before any bias or mask."""
    scores, routing = top.source, Routing(None, top["k"])
    mask = scores.made_by("aten.where.self")
    if mask and (fill := _number(mask["self"])) is not None and mask["other"].shape == scores.shape:
        groups = _kept_groups(mask["condition"], mask["other"], reshapes)
        if groups and mask["other"].dtype == scores.dtype:
            scores, routing = mask["other"], routing._replace(fill=fill, **groups)
    add = scores.made_by(_ADD)
    bias = add["other"] if add and add["alpha"] == 1 else None
    if add and isinstance(bias, Value) and bias.shape == scores.shape[1:] and add.source.shape == scores.shape:
        scores, routing = add.source, routing._replace(bias=bias)
    if (step := scores.made_by(_SOFTMAX)) and _is_last(step["dim"], scores):
        return routing._replace(logits=step.source, scoring="softmax"), scores
    if step := scores.made_by("aten.sigmoid.default"):
        return routing._replace(logits=step.source, scoring="sigmoid"), scores
    return routing._replace(logits=scores), scores


def _kept_groups(condition: Value, scores: Value, reshapes: frozenset[str]) -> dict[str, Any] | None:
    """The arguments for groups, if `condition` is true for the experts outside the groups with the best scores."""
    negations = ("aten.bitwise_not.default", "aten.logical_not.default")
    steps = [
        negations,
        ("aten._to_copy.default",),
        reshapes,
        ("aten.expand.default",),
        reshapes,
        ("aten.scatter.value",),
    ]
    nodes, value = [], condition
    for ops in steps:
        if not (node := value.made_by(*ops)):
            return None
        nodes.append(node)
        value = node.source
    spread, mark = nodes[3], nodes[5]
    top = mark["index"].made_by(_TOP_K)
    if not top or not _takes_best(top) or mark["index"] is not top.outputs[1] or not _is_last(mark["dim"], value):
        return None
    if mark["value"] != 1 or not _is_zeros(value) or not (found := _group_scores(top.source)):
        return None
    grouped, terms = found
    view = grouped.made_by(*reshapes)
    shapes = [condition.shape, spread.output.shape, spread.source.shape, value.shape, grouped.shape[0]]
    wanted = [scores.shape, grouped.shape, (*top.source.shape, 1), top.source.shape, scores.shape[0]]
    if not view or view.source is not scores or grouped.rank != 3 or shapes != wanted or condition.dtype != "bool":
        return None
    return {"groups": grouped.shape[1], "kept_groups": top["k"], "group_terms": terms}


def _is_zeros(value: Value) -> bool:
    filled = value.made_by("aten.full_like.default", "aten.full.default")
    return filled["fill_value"] == 0 if filled else value.is_constant and not np.asarray(value.data).any()


def _group_scores(value: Value) -> tuple[Value, int] | None:
    """The scores by group, and how many of each group's best are summed to give `value`."""
    node = value.made_by(_SUM, "aten.amax.default", "aten.max.dim")
    if not node or value is not node.output or node["keepdim"] or not _is_last(node["dim"], node.source):
        return None
    if node.op != _SUM:
        return node.source, 1
    top = node.source.made_by(_TOP_K)
    return (top.source, top["k"]) if top and _takes_best(top) and node.source is top.output else None


def _finishing(graph: Graph, routing: Routing, weights: Value) -> tuple[Routing, Value]:
    """Adds what is done to the chosen weights, and returns the final ones."""
    user = graph.sole_user(weights)
    if user and user.op == _SOFTMAX and _is_last(user["dim"], weights):
        routing, weights = routing._replace(finish="softmax"), user.output
    elif len(weights.users) == 2 and not graph.leaves(weights):
        divide = next((user for user in weights.users if user.op == _DIV and user.source is weights), None)
        if divide and (eps := _added_to_sum(graph, divide["other"], weights)) is not None:
            routing, weights = routing._replace(finish="normalize", eps=eps), divide.output
    user = graph.sole_user(weights)
    if user and user.op == _MUL and user.source is weights and (scale := _number(user["other"])) is not None:
        routing, weights = routing._replace(scale=scale), user.output
    return routing, weights


def _added_to_sum(graph: Graph, divisor: Any, weights: Value) -> float | None:
    """The number that is added to the sum of each row of `weights` to give `divisor`, which nothing else may need."""
    if not isinstance(divisor, Value) or not graph.sole_user(divisor):
        return None
    eps: float | None = 0.0
    if (add := divisor.made_by(_ADD)) and add["alpha"] == 1 and graph.sole_user(add.source):
        divisor, eps = add.source, _number(add["other"])
    total = divisor.made_by(_SUM)
    is_own = total and total.source is weights and total["keepdim"] and _is_last(total["dim"], weights)
    return eps if is_own and divisor.dtype == weights.dtype else None
