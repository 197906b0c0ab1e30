"""Computes only the rows that are kept, as when a language model returns the last position's logits."""

from typing import Any, cast

from vk_fusion.chains import formula_of
from vk_fusion.norms import RMS_NORM
from vk_fusion.projections import SLICE
from vkcore.plugin import Graph, Node, PassContext, Value, map_values


def hoist_slices(graph: Graph, context: PassContext) -> int:
    """Moves a slice ahead of each op that computes its rows independently, if only such slices read its result."""
    count, places = 0, {node: place for place, node in enumerate(graph.nodes)}
    for node in reversed(list(places)):
        if len(node.outputs) != 1 or graph.leaves(node.output) or node not in graph:
            continue
        whole, cuts = node.output, list(node.output.users)
        if not cuts or whole.is_scalar or any(cut.op != SLICE or cut.args != cuts[0].args for cut in cuts):
            continue
        axis = cuts[0]["dim"] % whole.rank - whole.rank
        rowwise = _rowwise_inputs(node, context) if axis < -1 and context.impl(cuts[0]) else []
        wide = [value for value in rowwise if value.rank >= -axis and value.shape[axis] == whole.shape[axis]]
        if not wide or any(value.is_constant for value in wide):
            continue
        narrow: dict[Value, Value] = {}
        for value in wide:
            shape = list(value.shape)
            shape[axis] = cuts[0].output.shape[axis]
            narrow[value] = graph.add(SLICE, cuts[0].named | {"self": value, "dim": axis}, value.like(shape=shape))
        narrowed = Node(node.op, _swapped(node.args, narrow), (cuts[0].output.like(),))
        if not context.impl(narrowed):
            for value in narrow.values():
                graph.remove(cast(Node, value.producer))
            continue
        places[graph.insert(narrowed)] = places[node]
        for cut in cuts:
            graph.replace(cut.output, narrowed.output)
            graph.remove(cut)
        count += 1
    if count:
        # Projections are merged in their order. If that changed, graphs of one model could not share the merged weight.
        graph.reorder(sorted(graph.nodes, key=lambda node: places.get(node, len(places))))
    return count


def _swapped(args: tuple[Any, ...], swaps: dict[Value, Value]) -> tuple[Any, ...]:
    return map_values(args, lambda value: swaps.get(value, value))


def _rowwise_inputs(node: Node, context: PassContext) -> list[Value]:
    """The inputs of which each row affects only the same row of the result. There are none if the op mixes rows."""
    impl = context.impl(node)
    if not impl or node.norm or node.epilogue:
        return []
    if node.op == RMS_NORM or impl.feature_args:
        x, *others = node.inputs
        return [x] if x not in others and all(other.is_constant or other.rank < 2 for other in others) else []
    formula = formula_of(node, context)
    return list(formula.inputs) if formula else []
