"""Spells every product with a constant matrix as aten.linear, so that other passes need know only that op."""

from typing import Any

from vkcore.plugin import FLOATS, Graph, Node, PassContext, Value

LINEAR = "aten.linear.default"
_VIEWS = ("aten.view.default", "aten._unsafe_view.default")


def as_linear(graph: Graph, context: PassContext) -> int:
    products = graph.find("aten.mm.default", "aten.addmm.default")
    constants = {_identity(value): value for value in graph.values() if value.is_constant} if products else {}
    count = 0
    for node in products:
        args: tuple[Any, ...] = node.args if len(node.args) > 2 else (None, *node.args, 1, 1)
        bias, x, matrix, beta, alpha = args
        is_plain = (beta, alpha) == (1, 1) and (bias is None or bias.shape == matrix.shape[1:])
        if not (is_plain and matrix.is_constant and matrix.dtype in FLOATS):
            continue
        weight = Value.constant(matrix.data.T, matrix.name, matrix.dtype)
        weight = constants.setdefault(_identity(weight), weight)  # a tied weight stays one constant
        x, result = _without_flattening(graph, x, node)
        graph.replace(result, graph.add(LINEAR, (x, weight, bias), result.like()))
        count += 1
    return count


def _identity(constant: Value) -> tuple[Any, ...]:
    assert constant.data is not None
    return constant.data.ctypes.data, constant.data.strides, constant.data.dtype, constant.shape, constant.dtype


def _without_flattening(graph: Graph, x: Value, product: Node) -> tuple[Value, Value]:
    """The operand and result outside the views that flatten the leading axes and restore them, if there are such."""
    flatten, restore = x.made_by(*_VIEWS), graph.sole_user(product.output)
    if flatten and restore and restore.op in _VIEWS:
        source = flatten.args[0]
        if source.shape[-1:] == x.shape[-1:] and restore.output.shape == (*source.shape[:-1], product.output.shape[-1]):
            return source, restore.output
    return x, product.output
