"""Moves an elementwise op into the kernel that makes its input. Examples are activations, gates and residuals."""

from typing import Any, cast

import numpy as np

from vk_fusion.chains import Formula, formula_of
from vk_fusion.projections import SLICE, feature_args
from vkcore.plugin import FLOATS, MAX_EPILOGUE_OPERANDS, Epilogue, Expr, Graph, Node, PassContext, Trait, Value, fits

_VIEW = "aten.view.default"


def fuse_epilogues(graph: Graph, context: PassContext) -> int:
    nodes = graph.nodes
    numbers = {node: number for number, node in enumerate(nodes)}
    count = 0
    for node in nodes:
        formula = formula_of(node, context) if node in graph else None
        if formula and node.output.dtype in FLOATS:
            # Try the input that is computed last first, since the other inputs are ready by the time its kernel runs.
            inputs = sorted(formula.inputs, key=lambda value: -numbers.get(value.producer, -1))  # type: ignore[arg-type]
            count += _fuse_gate(graph, context, node, formula) or any(
                _fuse_result(graph, context, node, formula, value) for value in inputs
            )
    return count


def _epilogue(formula: Formula, results: dict[Value, Expr], operands: list[Value], paired: bool) -> Epilogue | None:
    """`formula` as an epilogue, or None if it is too large. Its inputs that are not `results` join `operands`."""
    operands = list(dict.fromkeys([*operands, *(value for value in formula.inputs if value not in results)]))
    leaves = {value: Expr.input(2 + index) for index, value in enumerate(operands)} | results
    steps = Expr.from_steps(formula.steps, [leaves[value] for value in formula.inputs]).steps()
    is_small = len(operands) <= MAX_EPILOGUE_OPERANDS and fits(steps, 2 + len(operands))
    return Epilogue(steps, tuple(operands), paired) if is_small else None


def _fuse_result(graph: Graph, context: PassContext, node: Node, formula: Formula, value: Value) -> bool:
    """Try to move `node` into the kernel that makes its input `value`, even if reshapes lie between them."""
    if graph.sole_user(value) is not node or value.shape != node.output.shape:
        return False
    source, reshapes = value, []
    while (step := source.made_by(*context.ops_with(Trait.RESHAPE))) and graph.sole_user(step.source) is step:
        source = step.source
        reshapes.append(step)
    producer = source.producer
    impl = producer and context.impl(producer)
    if not producer or not impl or not impl.takes_epilogue or source.dtype not in FLOATS:
        return False
    others = producer.outputs[1:]  # such as a norm's statistics
    if any(other.users or graph.leaves(other) for other in others):
        return False
    views: list[Node] = []
    if source.shape != value.shape:
        reshaped = [item if item is value else _as_shape_of(source, value, item, views) for item in formula.inputs]
        if any(item is None for item in reshaped) or any(context.refusal(view) for view in views):
            return False
        formula = Formula(formula.steps, tuple(reshaped))  # type: ignore[arg-type]
    steps, operands, paired = producer.epilogue or Epilogue(Expr.input(0).steps())
    so_far = (
        Expr.from_steps(steps, [Expr.input(i) for i in range(2 + len(operands))])
        if producer.epilogue
        else Expr.input(0)
    )
    epilogue = _epilogue(formula, {value: so_far.rounded(source.dtype)}, list(operands), paired)
    result = source.like(dtype=node.output.dtype)
    fused = producer.copy(outputs=(result, *(other.like() for other in others)), epilogue=epilogue)
    if not epilogue or not context.impl(fused):
        return False
    added = [*views, fused]
    for step in reversed(reshapes):
        added.append(step.copy(source=added[-1].outputs[0], outputs=(step.output.like(dtype=result.dtype),)))
        if context.refusal(added[-1]) and not context.refusal(step):
            return False  # This reshape has a kernel for the old dtype, but none for the new.
    for new in added:
        graph.insert(new)
    graph.replace(node.output, added[-1].outputs[0])
    graph.remove(node)
    return True


def _as_shape_of(source: Value, value: Value, operand: Value, views: list[Node]) -> Value | None:
    """`operand` broadcasts against `value`, a reshape of `source`. Returns it in a shape that suits `source`."""
    same_rows = bool(source.rank) and source.shape[-1:] == value.shape[-1:]
    if operand.rank == 0 or (operand.rank == 1 and same_rows):
        return operand
    sizes: list[Any] = [size if isinstance(size, int) else -1 for size in source.shape]
    if operand.shape != value.shape or sizes.count(-1) > 1 or 0 in sizes:
        return None
    views.append(Node(_VIEW, {"self": operand, "size": tuple(sizes)}, (operand.like(shape=source.shape),)))
    return views[-1].output


def _fuse_gate(graph: Graph, context: PassContext, node: Node, formula: Formula) -> bool:
    """Try to move a formula of both halves of a projection's result, such as a gated activation, into the projection.

    The rows of the weight are interleaved, so that one thread computes both elements that the formula needs.
    """
    for value in formula.inputs:
        cut = value.made_by(SLICE)
        whole = cut.source if cut else value
        producer = whole.producer
        if not cut or not producer or not (positions := feature_args(producer, context)) or graph.leaves(whole):
            continue
        half, odd = divmod(cast(int, whole.shape[-1]), 2)  # The width is fixed, since the weights are constants.
        parts = {
            user["start"] or 0: user.output
            for user in whole.users
            if user.op == SLICE and user["dim"] in (-1, whole.rank - 1) and user["step"] == 1
            if user.output.shape == node.output.shape == (*whole.shape[:-1], half)
            and graph.sole_user(user.output) is node
        }
        if len(whole.users) != 2 or parts.keys() != {0, half} or odd or whole.dtype not in FLOATS:
            continue
        results = {parts[start]: Expr.input(index).rounded(whole.dtype) for index, start in enumerate((0, half))}
        epilogue = _epilogue(formula, results, [], paired=True)
        if not epilogue or not context.impl(producer.copy(outputs=node.outputs, epilogue=epilogue)):
            continue
        rows = np.arange(2 * half).reshape(2, half).T.reshape(-1)
        args = [
            Value.constant(arg.data[rows], arg.name, arg.dtype) if at in positions and arg is not None else arg
            for at, arg in enumerate(producer.args)
        ]
        graph.edit(node, op=producer.op, args=args, norm=producer.norm, epilogue=epilogue)
        for user in list(whole.users):
            graph.remove(user)
        producer.args = ()  # This frees the old weights now, rather than when the pass ends.
        return True
    return False
