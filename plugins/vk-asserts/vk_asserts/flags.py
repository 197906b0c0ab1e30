"""Finds asserts on a bool tensor that export wrote as asserts on its `.item()`, which would wait for the GPU."""

import operator

from vk_asserts.checks import COMPARISONS, SCALAR
from vk_asserts.wording import spell
from vkcore.plugin import Graph, Node, PassContext, Value


def assert_on_tensors(graph: Graph, context: PassContext) -> int:
    """Replaces the asserts of `torch._check(flag.item())` and `torch._check_tensor_all` with one on the tensor."""
    count = 0
    for read in graph.find("aten._local_scalar_dense.default"):
        if read.source.dtype != "bool":
            continue
        if_true, if_false = (_verdicts(graph, read.output, flag) for flag in (True, False))
        if if_true and if_false and all(if_true.values()) and not all(if_false.values()):
            text = f"{spell(read.output, graph)} must be true"
            graph.insert(Node("aten._assert_async.msg", (read.source, text), (), scope=read.scope))
            for node in if_true:
                graph.remove(node)
            count += 1
    return count


def _verdicts(graph: Graph, scalar: Value, number: int) -> dict[Node, bool] | None:
    """Whether each assert that depends on `scalar` passes if it equals `number`. None if it has any other use."""
    verdicts = {}
    for node in scalar.users:
        if node.inputs != [scalar] or node.source is not scalar:
            return None
        if node.op == SCALAR:
            verdicts[node] = bool(number)
            continue
        if node.op in COMPARISONS:
            result = getattr(operator, node.op.removeprefix("sym."))(number, node["right"])
        elif node.op == "sym.ite":
            _, then, otherwise = node.args
            result = then if number else otherwise
        else:
            return None
        if (further := _verdicts(graph, node.output, result)) is None:
            return None
        verdicts |= further
    return None if graph.leaves(scalar) else verdicts
