"""Finds the experts' products in the three ways that PyTorch code spells them without a loop."""

from typing import Any

import numpy as np

from vk_experts.ops import ROW_GROUPS
from vk_experts.stacks import add_product, stack_of, turned_source
from vkcore.plugin import Graph, Node, PassContext, Trait, Value, map_values

INDEX, SLICE, EXPAND = "aten.index.Tensor", "aten.slice.Tensor", "aten.expand.default"
_BMM, _SQUEEZE, _UNSQUEEZE = "aten.bmm.default", "aten.squeeze.dims", "aten.unsqueeze.default"
# The second is what Transformers calls for the dtypes that PyTorch's own op lacks.
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def find_products(graph: Graph, context: PassContext) -> int:
    count = 0
    for node in graph.find(_BMM, INDEX, *_GROUPED):
        rewrite = {_BMM: _gathered, INDEX: _picked}.get(node.op, _grouped)
        size = len(graph)
        if result := rewrite(graph, context, node):
            for added in graph.newest(len(graph) - size):
                added.scope = node.scope
            graph.replace(node.output, result)
            count += 1
    graph.remove_dead()
    return count


def _gathered(graph: Graph, context: PassContext, node: Node) -> Value | None:
    """bmm(stack[chosen], x[..., None]), or bmm(x[:, None], stack[chosen])."""
    for matrices, vectors, axis in ((node["self"], node["mat2"], 2), (node["mat2"], node["self"], 1)):
        is_turned = axis == 1
        if source := turned_source(matrices):
            matrices, is_turned = source, not is_turned
        gather = matrices.made_by(INDEX)
        if not gather or len(gather["indices"]) != 1 or vectors.shape[axis] != 1:
            continue
        (chosen,), stack = gather["indices"], stack_of(gather.source, is_turned, context)
        if stack and chosen.rank == 1:
            x = graph.add(_SQUEEZE, (vectors, (axis,)), vectors.like(shape=(vectors.shape[0], stack.shape[2])))
            if y := add_product(graph, context, x, chosen, stack):
                return graph.add(_UNSQUEEZE, (y, axis), node.output.like())
    return None


def _grouped(graph: Graph, context: PassContext, node: Node) -> Value | None:
    """grouped_mm(x, stack, ends), in which the rows of x are sorted by expert."""
    x, matrices, ends, *others = node.args
    stack = stack_of(matrices, True, context)
    if not stack or x.rank != 2 or not ends or ends.shape != stack.shape[:1] or any(others):
        return None
    groups = Node(ROW_GROUPS, (ends, x), tuple(Value(dtype, x.shape[:1]) for dtype in ("int32", "float32")))
    if not context.impl(groups):
        return None
    chosen, shares = graph.insert(groups).outputs
    return add_product(graph, context, x, chosen, stack, shares)


def _picked(graph: Graph, context: PassContext, node: Node) -> Value | None:
    """y[chosen, arange(tokens)[:, None]], where y has every expert's result for every token."""
    results, indices = node.source, node["indices"]
    if results.rank != 3 or len(indices) != 2 or not all(indices) or indices[0].rank != 2:
        return None
    if indices[0].shape[0] != results.shape[1] or not _counts_rows(indices[1], results.shape[1], context):
        return None
    return _Picker(graph, context, indices[0], results.shape[:2]).pick(results)


def _counts_rows(value: Value, count: Any, context: PassContext) -> bool:
    """Whether it is arange(count)[:, None]."""
    if value.shape != (count, 1) or value.dtype == "bool":
        return False
    if value.is_constant:
        return np.array_equal(np.ravel(value.data), np.arange(count))  # type: ignore[arg-type]
    view = value.made_by(*context.ops_with(Trait.RESHAPE))
    node = view and view.source.made_by("aten.arange.start_step")
    return bool(node and node["start"] == 0 and node["step"] == 1)


class _Picker:
    """Turns what computes [experts, tokens, width] into what computes only the chosen [tokens, slots, width]."""

    def __init__(self, graph: Graph, context: PassContext, chosen: Value, leading: tuple[Any, ...]) -> None:
        self._graph, self._context, self._chosen, self._leading = graph, context, chosen, leading
        self._done: dict[Value, Value | None] = {}

    def pick(self, value: Value) -> Value | None:
        if value not in self._done:
            self._done[value] = self._pick(value) if value.rank == 3 and value.shape[:2] == self._leading else None
        return self._done[value]

    def _pick(self, value: Value) -> Value | None:
        if product := value.made_by(_BMM):
            return self._product(product["self"], product["mat2"], True)
        if (source := turned_source(value)) and (product := source.made_by(_BMM)):
            x = turned_source(product["mat2"])
            return x and self._product(x, product["self"], False)
        node = value.producer
        impl = node and self._context.impl(node)
        if not node or not impl or not (impl.formula or (node.op == SLICE and node["dim"] in (2, -1))):
            return None
        operands = {operand: self._operand(operand) for operand in node.inputs}
        if not all(operands.values()) or not any(self._done.get(operand) for operand in operands):
            return None
        result = value.like(shape=(*self._chosen.shape, value.shape[2]))
        return self._graph.add(node.op, map_values(node.args, operands.get), result)

    def _operand(self, value: Value) -> Value | None:
        if value.rank <= 1:
            return value
        if value.data is not None and value.is_constant and value.shape[:-1] == (self._leading[0], 1):
            rows = Value.constant(value.data[:, 0], value.name, value.dtype)
            return self._graph.add(
                INDEX, (rows, (self._chosen,)), rows.like(shape=(*self._chosen.shape, rows.shape[1]))
            )
        return self.pick(value)

    def _product(self, x: Value, matrices: Value, is_turned: bool) -> Value | None:
        stack, spread = stack_of(matrices, is_turned, self._context), x.made_by(EXPAND)
        is_shared = spread and spread.source.shape in (x.shape[1:], (1, *x.shape[1:]))
        rows = stack and (spread.source if spread and is_shared else self.pick(x))
        return add_product(self._graph, self._context, rows, self._chosen, stack) if stack and rows else None
