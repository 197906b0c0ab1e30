"""Export asks a slice for its length when its ends come from data. The host can tell without waiting for the GPU."""

from collections.abc import Iterator
from typing import Any

from vkcore.plugin import Dim, Graph, HostOp, PassContext, Value

SIZE, LENGTH = "aten.sym_size.int", "vk.slice_length"


def compute_slice_sizes(graph: Graph, context: PassContext) -> int:
    queries = graph.find(SIZE)
    known = {value.size: value for value in graph.values() if value.size} if queries else {}
    count = 0
    for node in queries:
        tensor, axis = node.args
        cut = tensor.made_by("aten.slice.Tensor")
        if cut and cut.args[1] % tensor.rank == axis % tensor.rank:
            whole = _as_argument(cut.args[0].shape[axis], graph, known)
            if whole is not None and whole is not node.output:
                graph.edit(node, op=LENGTH, args=(whole, *cut.args[2:]))
                count += 1
    return count


def _as_argument(size: int | Dim, graph: Graph, known: dict[Dim, Value]) -> Any:
    if not isinstance(size, Dim):
        return size
    for value in graph.inputs:
        if size in value.shape:
            return graph.add(SIZE, (value, value.shape.index(size)), Value("int", is_scalar=True, size=size))
    # Only a length worked out here is sure not to depend on the slice itself.
    scalar = known.get(size)
    return scalar if scalar and scalar.made_by(LENGTH) else None


def size_ops() -> Iterator[HostOp]:
    yield HostOp(SIZE, lambda array, axis: array.shape[axis])
    yield HostOp(LENGTH, lambda size, *bounds: len(range(size)[slice(*bounds)]))
