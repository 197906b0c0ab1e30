"""Works out how large each tensor of a graph can get, from its weights and from the rules that ops declare."""

import math
from functools import partial
from typing import Any

from vkcore.kernel.formula import Expr
from vkcore.program.arrays import to_torch
from vkcore.program.dtypes import FLOATS
from vkcore.program.graph import Graph, Node, Value, map_values
from vkcore.program.op_names import Trait
from vkcore.records import OpImpl, PassContext
from vkcore.records.bounds import Bound, of_formula

HALF_MAX = 65504.0
_DEEPEST = 40  # A longer chain of ops with no norm in it gives no useful bound.


class Bounds:
    """Call it with a Value or a number. It reads a weight only if a bound that was asked for depends on it."""

    def __init__(self, context: PassContext) -> None:
        self._context = context
        self._known: dict[Value, Bound] = {}
        self._depth = 0

    def __call__(self, item: Any) -> Bound:
        if not isinstance(item, Value):
            return Bound(abs(item or 0))
        if item not in self._known:
            self._depth += 1
            self._known[item] = self._of_value(item) if self._depth < _DEEPEST else Bound()
            self._depth -= 1
        return self._known[item]

    def of_argument(self, node: Node, value: Value) -> Bound:
        """The bound of an argument as the op itself sees it, after any norm that was fused into the node."""
        return Bound.of_norm(value, node.norm.weight) if node.norm and value is node.source else self(value)

    def _of_value(self, value: Value) -> Bound:
        if value.is_constant and value.dtype in FLOATS:
            return Bound(peak_of(value))
        if value.dtype == "bool":
            return Bound(1)
        node = value.producer
        if not node or value is not node.output or not (impl := self._context.impl(node)):
            return Bound()
        result = self._of_op(node, impl)
        if not node.epilogue:
            return result
        result = Bound(result.peak) if node.epilogue.paired else result  # Pairing makes other rows.
        return of_formula(
            node.epilogue.steps, [lambda: result] * 2 + [partial(self, x) for x in node.epilogue.operands]
        )

    def _of_op(self, node: Node, impl: OpImpl) -> Bound:
        if impl.bound:
            return impl.bound(node, partial(self.of_argument, node))
        if impl.is_view:
            is_reshape = node.op in self._context.ops_with(Trait.RESHAPE)
            is_cut = node.op in ("aten.slice.Tensor", "aten.select.int") and (node["dim"] + 1) % node.source.rank
            keeps_rows = (is_reshape or is_cut) and node.source.shape[-1:] == node.output.shape[-1:]
            return self(node.source) if keeps_rows else Bound(self(node.source).peak)
        inputs = list(dict.fromkeys(node.inputs))
        if impl.formula and inputs and not any(value.is_scalar for value in inputs):
            leaves = {value: Expr.input(index) for index, value in enumerate(inputs)}
            if expr := impl.formula(node, *map_values(node.args, leaves.__getitem__)):
                return of_formula(expr.steps(), [partial(self, value) for value in inputs])
        return Bound()


def peak_of(value: Value) -> float:
    """The largest magnitude in a constant or in a buffer's first contents. It is infinite if there is a NaN."""
    assert value.data is not None
    ends = [abs(float(end)) for end in to_torch(value.data).aminmax()] if value.data.size else [0.0]
    return math.inf if any(map(math.isnan, ends)) else max(ends)


def mark_large_operands(graph: Graph, context: PassContext) -> set[Value]:
    """Sets `exceeds_half` on each node that would round an activation which may be too large for float16.

    Where nothing is known of an activation, that is done only for ops that can then still be fast. Returns the values
    that must stay float32 for these nodes.
    """
    bounds, wide = Bounds(context), set()
    for node in graph.nodes:
        if not (impl := context.impl(node)):
            continue
        operands = [node.args[at] for at in impl.half_args if isinstance(at, int)]
        operands += node.epilogue.operands if node.epilogue and "epilogue" in impl.half_args else ()
        operands = [x for x in operands if isinstance(x, Value) and x.dtype == "float32" and not x.is_constant]
        peaks = {value: bounds.of_argument(node, value).peak for value in operands}
        large = {value for value, peak in peaks.items() if HALF_MAX < peak < math.inf}
        if impl.scales_rows and node.source in peaks and (large or not peaks[node.source] <= HALF_MAX):
            large.add(node.source)
        elif large and not impl.scales_rows:
            large = set(operands)  # Any of them may receive the large elements, as a cache does.
            context.note(f"{node.op} computes in float32 where the weights let its operands exceed float16's range.")
        node.exceeds_half = bool(large)
        wide |= large
    return wide
