"""Computes the length of a slice on the host.

When the ends of a slice come from data, the exported graph reads the length from the sliced tensor, which would make
the host wait for the GPU.
"""

from collections.abc import Iterator
from typing import Any

from vkcore.plugin import Dim, Graph, HostOp, OpSchema, PassContext, Value

SIZE, LENGTH = "aten.sym_size.int", "vk.slice_length"


def compute_slice_sizes(graph: Graph, context: PassContext) -> int:
    queries = graph.find(SIZE)
    known = {value.size: value for value in graph.values() if value.size} if queries else {}
    count = 0
    for node in queries:
        tensor, axis = node["self"], node["dim"]
        cut = tensor.made_by("aten.slice.Tensor")
        if cut and cut["dim"] % tensor.rank == axis % tensor.rank:
            whole = _as_argument(cut.source.shape[axis], graph, known)
            if whole is not None and whole is not node.output:
                bounds = {name: cut[name] for name in ("start", "end", "step")}
                graph.edit(node, op=LENGTH, args={"size": whole, **bounds})
                count += 1
    return count


def _as_argument(size: int | Dim, graph: Graph, known: dict[Dim, Value]) -> Any:
    """A number or a scalar Value that equals `size`, or None if the host cannot know it early."""
    if not isinstance(size, Dim):
        return size
    for value in graph.inputs:
        if size in value.shape:
            args = {"self": value, "dim": value.shape.index(size)}
            return graph.add(SIZE, args, Value("int", is_scalar=True, size=size))
    # Any other scalar of this size might be computed from the slice itself, which would make a cycle.
    scalar = known.get(size)
    return scalar if scalar and scalar.made_by(LENGTH) else None


def size_ops() -> Iterator[HostOp | OpSchema]:
    yield OpSchema(LENGTH, ("size", "start", "end", "step"))
    yield HostOp(SIZE, lambda array, axis: array.shape[axis])
    yield HostOp(LENGTH, lambda size, *bounds: len(range(size)[slice(*bounds)]))
