"""Chooses which float32 tensors are stored as float16 under precision="fp16".

A tensor is narrowed only if every op that reads it says that it may be. So weights, matrix operands and caches become
halves, while masks, angles and running sums, which halves would break, stay as they are. So do activations that may be
too large.
"""

from collections.abc import Callable, Collection

from vkcore.compiler.bounds import HALF_MAX, peak_of
from vkcore.program.graph import Graph, Node, Value, values_in
from vkcore.records import PassContext


def store_as_half(graph: Graph, context: PassContext, buffers: Collection[str], large: set[Value]) -> None:
    """`buffers` names the mutable buffers that may be stored as halves. The values in `large` may not be."""
    nodes = graph.nodes
    impls = {node: context.impl(node) for node in nodes}
    kept = {*graph.outputs, *large}  # These must stay float32, as must the next values of float32 buffers.
    allowed: dict[Value, bool] = {}

    def is_view(node: Node) -> bool:
        impl = impls[node]
        return bool(impl and impl.is_view)

    def allows(node: Node, value: Value) -> bool:
        impl = impls[node]
        if impl is None:
            return False
        places = {position for position, arg in enumerate(node.args) if value in values_in(arg)}
        places |= {name for name in ("norm", "epilogue") if value in values_in(getattr(node, name))}  # type: ignore[misc]
        if impl.is_view and places == {0}:
            return all(allowed[output] for output in node.outputs)
        # The input of a fused norm stays float32, because it may be far larger than its normalized form.
        return places <= set(impl.half_args) and not (node.norm and 0 in places)

    def decide(value: Value) -> bool:
        return value.dtype == "float32" and value not in kept and all(allows(node, value) for node in value.users)

    # A buffer's next value may be another buffer, or a view of one. So keeping one buffer float32 can force another
    # to stay float32, and the loop below repeats until no more are forced.
    candidates = {value for value in graph.values() if value.mutable and value.name in buffers}
    candidates = {value for value in candidates if value.dtype == "float32" and _fits_half(value)}
    while True:
        kept |= {value for target, value in graph.updates.items() if target not in candidates}
        for node in reversed(nodes):
            allowed |= {value: decide(value) for value in node.outputs}
        if not (refused := {target for target in candidates if not decide(target)}):
            break
        candidates -= refused
    for value in graph.values():
        if value in candidates or (value.is_constant and value.users and decide(value) and _fits_half(value)):
            _narrow(value, context, is_view)
    next_of = {value: target for target, value in graph.updates.items()}
    for node in nodes:
        for value in node.outputs:
            is_wanted = next_of[value].dtype == "float16" if value in next_of else bool(value.users)
            if is_wanted and allowed[value] and impls[node] and not is_view(node):
                _narrow(value, context, is_view)


def _fits_half(value: Value) -> bool:
    return peak_of(value) <= HALF_MAX


def _narrow(value: Value, context: PassContext, is_view: Callable[[Node], bool]) -> None:
    """Narrow `value` and its views, unless some kernel would then refuse."""
    family = [value]
    for member in family:
        family += [
            output for node in member.users if is_view(node) and node.source is member for output in node.outputs
        ]
    for member in family:
        member.dtype = "float16"
    touched = {node for member in family for node in (member.producer, *member.users) if node}
    if not all(context.impl(node) for node in touched):
        for member in family:
            member.dtype = "float32"
