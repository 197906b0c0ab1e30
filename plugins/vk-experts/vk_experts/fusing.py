"""Moves what surrounds a product of the experts into it: repeating the tokens, the bias, the gate and the sum."""

from typing import Any

from vk_experts.ops import LINEAR, PACKED_LINEAR
from vk_experts.spellings import EXPAND, INDEX, SLICE
from vkcore.plugin import Epilogue, Expr, Graph, Node, PassContext, Trait, Value, fits, map_values

_ADD, _MUL, _SUM = "aten.add.Tensor", "aten.mul.Tensor", "aten.sum.dim_IntList"


def absorb_neighbours(graph: Graph, context: PassContext) -> int:
    count = 0
    for node in graph.find(LINEAR):
        _read_tokens(graph, context, node)
        _normalize_views(graph, context, node["input"])
        for absorb in (_absorb_bias, _absorb_sum):
            _drop_round_trip(graph, context, node.output)
            count += not node["shares"] and absorb(graph, context, node)
    return count


def _before_reshapes(value: Value, context: PassContext) -> list[Value]:
    """`value`, and each value that it is a reshape of, nearest first."""
    view = value.made_by(*context.ops_with(Trait.RESHAPE))
    return [value, *(_before_reshapes(view.source, context) if view else ())]


def _after_reshapes(graph: Graph, context: PassContext, value: Value) -> list[Value]:
    """`value`, and the reshapes that are its only use, nearest first."""
    user = graph.sole_user(value)
    is_reshape = user and user.op in context.ops_with(Trait.RESHAPE)
    return [value, *(_after_reshapes(graph, context, user.output) if user and is_reshape else ())]


def _take_over(graph: Graph, context: PassContext, node: Node, last: Node, **changes: Any) -> bool:
    """Changes `node` so that it gives the result of `last`, if its kernel takes that."""
    result = last.output.like()
    if not context.impl(node.copy(outputs=(result,), **changes)):
        return False
    graph.edit(node, outputs=(result,), **changes)
    graph.replace(last.output, result)
    graph.remove(last)
    return True


def _read_tokens(graph: Graph, context: PassContext, node: Node) -> None:
    """Reads the input from before any reshapes, and from before its rows were repeated for each of their experts."""
    x, depth = _before_reshapes(node["input"], context)[-1], node["input"].shape[-1]
    spread = x.made_by(EXPAND)
    is_repeat = spread and x.rank == 3 and spread.source.shape == (x.shape[0], 1, depth) and x.shape[2] == depth
    forms = _before_reshapes(spread.source if spread and is_repeat else node["input"], context)
    graph.edit(node, args={"input": [form for form in forms if form.shape[-1:] == (depth,)][-1]})


def _normalize_views(graph: Graph, context: PassContext, x: Value) -> None:
    """If `x` is a norm's result, gives its reshapes norms of their own, which the router's kernel can then apply."""
    if norm := x.made_by(*context.ops_with(Trait.RMS_NORM)):
        for view in list(x.users):
            if view.op in context.ops_with(Trait.RESHAPE) and view.output.shape[-1:] == x.shape[-1:]:
                rows = norm["x"].like(shape=view.output.shape)
                graph.insert(view.copy(source=norm["x"], outputs=(rows,)))
                moved = graph.insert(norm.copy(args={"x": rows}, outputs=(view.output.like(),)))
                graph.replace(view.output, moved.output)
                graph.remove(view)


def _drop_round_trip(graph: Graph, context: PassContext, value: Value) -> None:
    last = [form for form in _after_reshapes(graph, context, value) if form.shape == value.shape][-1]
    if last is not value and last.producer:
        graph.replace(last, value)
        graph.remove(last.producer)


def _other_operand(node: Node, value: Value) -> Value | None:
    other = node["other"] if node["self"] is value else node["self"]
    return other if isinstance(other, Value) and other is not value and not other.is_scalar else None


def _absorb_bias(graph: Graph, context: PassContext, node: Node) -> bool:
    """y + bias[chosen]"""
    y, add = node.output, graph.sole_user(node.output)
    other = _other_operand(add, y) if add and add.op == _ADD and add["alpha"] == 1 else None
    gather = other and other.made_by(INDEX)
    if not add or not gather or gather["indices"] != (node["chosen"],) or not gather.source.is_constant:
        return False
    table = gather.source
    bias = Value.constant(table.data.reshape(-1), table.name, table.dtype)
    is_own = table.shape == (node["experts"], y.shape[-1])
    return is_own and _take_over(graph, context, node, add, args={"bias": bias})


def _absorb_sum(graph: Graph, context: PassContext, node: Node) -> bool:
    """(y * shares[..., None]).sum(1), with y as [tokens, slots, width] before or after the multiplication."""
    y = _after_reshapes(graph, context, node.output)[-1]
    scale = graph.sole_user(y)
    shares = _other_operand(scale, y) if scale and scale.op == _MUL else None
    if not scale or not shares or shares.shape != (*y.shape[:-1], 1):
        return False
    terms = _after_reshapes(graph, context, scale.output)[-1]
    total, width = graph.sole_user(terms), node.output.shape[-1:]
    if not total or total.op != _SUM or total["dim"] not in ((1,), (-2,)) or total["keepdim"] or terms.rank != 3:
        return False
    args = {"shares": _before_reshapes(shares, context)[-1], "summed": terms.shape[1]}
    fit = y.shape[-1:] == terms.shape[-1:] == width and isinstance(terms.shape[1], int)
    return fit and _take_over(graph, context, node, total, args=args)


def fuse_gates(graph: Graph, context: PassContext) -> int:
    """Makes a formula of both halves of a product, or of its even and odd columns, the product's epilogue."""
    count = 0
    for node in graph.find(LINEAR, PACKED_LINEAR):
        y, cuts = node.output, list(node.output.users)
        if node.epilogue or graph.leaves(y) or len(cuts) != 2 or not all(_cuts_columns(cut) for cut in cuts):
            continue
        width: Any = y.shape[-1]
        parts = {range(width)[cut["start"] : cut["end"] : cut["step"]]: cut.output for cut in cuts}
        halves = range(width // 2) in parts
        order = (range(width // 2), range(width // 2, width)) if halves else (range(0, width, 2), range(1, width, 2))
        gate = graph.sole_user(cuts[0].output)
        if parts.keys() != set(order) or not gate or gate is not graph.sole_user(cuts[1].output):
            continue
        impl, leaves = context.impl(gate), {parts[key]: Expr.input(at).rounded(y.dtype) for at, key in enumerate(order)}
        if not impl or not impl.formula or set(gate.inputs) != leaves.keys():
            continue
        expr = impl.formula(gate, *map_values(gate.args, leaves.__getitem__))
        if expr and fits(expr.steps(), 2):
            epilogue = Epilogue(expr.steps(), (), paired=True)
            count += _take_over(graph, context, node, gate, args={"halves": halves}, epilogue=epilogue)
    return count


def _cuts_columns(node: Node) -> bool:
    return node.op == SLICE and node["dim"] in (-1, node.source.rank - 1) and len(node.inputs) == 1
