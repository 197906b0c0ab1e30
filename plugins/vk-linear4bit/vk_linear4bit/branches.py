"""Linear layers that first add a normalized branch to the residual stream, as those of Gemma and OLMo 2 do.

Such an op takes the branch as its `input`, and computes `total = residual + norm(input) * gains[0]`. It multiplies the
weight by that total, or by `norm(total) * gains[1]` if `gains` has a second row. Its results are the product and the
total. The norms are RMS norms with `eps`, and all these tensors are float32.
"""

import math
from typing import Any

import numpy as np

from vk_linear4bit import ops
from vk_linear4bit.kernels import build_linear, linear_parts, takes_matvec
from vk_linear4bit.matmul import uses_matrix_units
from vk_linear4bit.matvec import Branch, can_add_branch, multiply_rows
from vkcore.plugin import Call, Expr, Graph, Node, PassContext, Shader, Tensor, Trait, Value, tuning

# For each linear op, the op that also adds a branch.
ADDING = {op: f"{op.partition('/')[0]}/adding" for op in ops.LINEAR_ARGUMENTS}
ARGUMENTS = (*ops.LINEAR_ARGUMENTS[ops.LINEARS[4]], "residual", "gains", "eps")
_ADD_BRANCH = Shader(__file__, "add_branch")
_RESULT, _OPERAND = Expr.input(0), Expr.input(2)
_SUMS = ((_RESULT + _OPERAND).steps(), (_OPERAND + _RESULT).steps())


def fuse_branches(graph: Graph, context: PassContext) -> int:
    """Finds each norm whose epilogue adds a residual, and moves it into the linear layers that read the total."""
    count = 0
    for norm in graph.find(*context.ops_with(Trait.RMS_NORM)):
        if not norm.epilogue or norm.epilogue.steps not in _SUMS or len(norm.epilogue.operands) != 1:
            continue
        layers = [(user, fused) for user in norm.output.users if (fused := _with_branch(user, norm, context))]
        for layer, fused in layers:
            graph.replace(layer.output, graph.insert(fused).output)
        if layers:  # Each of them computes the total, but only the first stores it.
            graph.replace(norm.output, layers[0][1].outputs[1])
        for layer, _ in layers:
            graph.remove(layer)
        count += len(layers)
    return count


def _with_branch(layer: Node, norm: Node, context: PassContext) -> Node | None:
    impl, total = context.impl(layer), norm.output
    if not impl or impl.build is not build_linear or layer.source is not total:
        return None  # Another plugin's kernel for a linear op keeps its nodes.
    weights = [norm["weight"], *([layer.norm.weight] if layer.norm else [])]
    # An input that is not a constant might depend on the total, which would make a cycle.
    if not all(value.is_constant for value in (*layer.inputs[1:], *filter(None, weights))):
        return None
    if layer.norm and layer.norm.eps != norm["eps"]:
        return None
    gains = np.ones((len(weights), total.shape[-1]), np.float32)  # type: ignore[type-var]
    for row, weight in zip(gains, weights, strict=True):
        row[:] = weight.data if weight else 1
    args = {"table": None, "format": None} | layer.named | {"input": norm["x"], "eps": norm["eps"]}
    args |= {"residual": norm.epilogue.operands[0], "gains": Value.constant(gains, "branch_norms")}  # type: ignore[union-attr]
    fused = layer.copy(op=ADDING[layer.op], args=args, norm=None, outputs=(layer.output.like(), total.like()))
    return fused if context.impl(fused) else None


def accepts_adding(node: Node) -> str | None:
    x, residual = node["input"], node["residual"]
    if any(value.dtype != "float32" for value in (x, residual, node["gains"], *node.outputs[1:])):
        return "the branch, the residual and the gains must be float32"
    if node.norm or x.shape != residual.shape:
        return "it takes no other norm, and no residual that needs broadcasting"
    return ops.accepts_linear(node)


def adding_shapes(x: Tensor, *args: Any) -> list[tuple[int, ...]]:
    *weight, residual, gains, _ = args
    if residual.shape != x.shape or gains.shape not in ((1, x.shape[-1]), (2, x.shape[-1])):
        raise ValueError("the residual or the gains do not fit the input")
    if x.shape[-1] > tuning.LONGEST_HELD_ROW:
        raise ValueError(f"rows of more than {tuning.LONGEST_HELD_ROW} elements do not fit in registers")
    return [ops.linear_shape(x, *weight), x.shape]


def build_adding(call: Call, x: Tensor, *args: Any) -> None:
    packed, scales, bias, table, text, residual, gains, eps = args
    format, depth = ops.layout(packed, scales, table, text)
    x, residual, gains, total = call.dense(x), call.dense(residual), call.dense(gains), call.output(1)
    weight = packed.shape[0], format, table is not None
    if takes_matvec(call, x) and can_add_branch(call, x, *weight):
        parts = linear_parts(call, packed, scales, bias, table, text)
        multiply_rows(call, x, *weight, parts, Branch(residual, gains, float(eps), total if call.used[1] else None))
        return
    is_half = not takes_matvec(call, x) and uses_matrix_units(call, x) and not call.exceeds_half
    y = call.empty(x.shape, "float16" if is_half else "float32") if gains.shape[0] == 2 else None
    workgroup = call.features.tuning.rows.norm_workgroup(depth, call.features.subgroup_size)
    call.dispatch(
        _ADD_BRANCH,
        groups=math.prod(x.shape[:-1]),
        workgroup=workgroup,
        reads={"branch": x, "residual": residual, "gains": gains},
        writes={"total": total, "y": y},
        params={"quads": depth // 4, "eps": float(eps)},
        constants={"HELD": -(-depth // (4 * workgroup))},
    )
    if packed.shape[0]:
        build_linear(call, y or total, packed, scales, bias, table, text)
