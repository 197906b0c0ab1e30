"""Tells which nodes are alike, such as the same op in each of a model's layers."""

from typing import Any

from vkcore.program.graph import Graph, Value
from vkcore.runtime.planning.partition import Kernel


def computed_from_constants(graph: Graph) -> set[Value]:
    """The constants, and the tensors that come from one constant through ops with no other tensor as input."""
    found: set[Value] = set()
    for node in graph.nodes:
        tensors = [value for value in node.inputs if not value.is_scalar]
        found.update(value for value in tensors if value.is_constant)
        if len(tensors) == 1 and tensors[0] in found:
            found.update(node.outputs)
    return found


def signature_of(kernel: Kernel) -> tuple[Any, ...]:
    """All that the kernel can know of its node, other than the layouts of its tensors and the values of its scalars."""

    def described(arg: Any) -> Any:
        if isinstance(arg, Value):
            return arg.is_scalar, arg.dtype
        # Literals go by their repr, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
        return tuple(map(described, arg)) if isinstance(arg, tuple) else repr(arg)

    node = kernel.node
    packed = [node.args[position].shape for position in kernel.impl.packs]
    results = [(value.dtype, value.shape) for value in node.outputs]
    return kernel.impl, node.op, node.exceeds_half, described((node.args, node.norm, node.epilogue)), *packed, *results
