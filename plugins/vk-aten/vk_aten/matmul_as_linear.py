"""Rewrites every product with a constant matrix as aten.linear, so that other passes need to know only that op."""

from typing import Any

from vkcore.plugin import FLOATS, Graph, PassContext, Trait, Value

LINEAR = "aten.linear.default"
_MM, _ADDMM = "aten.mm.default", "aten.addmm.default"


def as_linear(graph: Graph, context: PassContext) -> int:
    products = graph.find(_MM, _ADDMM)
    constants = {_identity(value): value for value in graph.values() if value.is_constant} if products else {}
    count = 0
    for node in products:
        if node.op == _ADDMM:
            x, matrix, bias, beta, alpha = node["mat1"], node["mat2"], node["self"], node["beta"], node["alpha"]
        else:
            x, matrix, bias, beta, alpha = node["self"], node["mat2"], None, 1, 1
        is_plain = (beta, alpha) == (1, 1) and (bias is None or bias.shape == matrix.shape[1:])
        if not (is_plain and matrix.is_constant and matrix.dtype in FLOATS):
            continue
        weight = Value.constant(matrix.data.T, matrix.name, matrix.dtype)
        weight = constants.setdefault(_identity(weight), weight)  # A tied weight must stay a single constant.
        x, result = graph.unflattened(x, node.output, context.ops_with(Trait.RESHAPE))
        graph.replace(result, graph.add(LINEAR, {"input": x, "weight": weight, "bias": bias}, result.like()))
        count += 1
    return count


def _identity(constant: Value) -> tuple[Any, ...]:
    assert constant.data is not None
    return constant.data.ctypes.data, constant.data.strides, constant.data.dtype, constant.shape, constant.dtype
