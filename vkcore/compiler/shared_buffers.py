"""Makes the methods of one program agree about the mutable buffers that they share."""

from collections.abc import Sequence

import numpy as np

from vkcore.compiler.bounds import mark_large_operands
from vkcore.compiler.precision import store_as_half
from vkcore.errors import VkcoreError
from vkcore.program.arrays import place_of
from vkcore.program.graph import Graph
from vkcore.records import PassContext


def mark_shared_buffers(graphs: Sequence[Graph]) -> None:
    """A method that only reads a buffer has it as a constant. It is not one if another method writes to it."""
    values = [graph.values() for graph in graphs]
    for writer, own in enumerate(values):
        others = [value for number, held in enumerate(values) if number != writer for value in held]
        for buffer in [value for value in own if value.mutable]:
            for value in others:
                if value.is_constant and (value.name == buffer.name or _is_same(value.data, buffer.data, buffer.name)):
                    value.name, value.mutable = buffer.name, True


def _is_same(data: np.ndarray | None, buffer: np.ndarray | None, name: str) -> bool:
    assert data is not None and buffer is not None
    if not np.may_share_memory(data, buffer):
        return False
    if place_of(data) != place_of(buffer) and np.shares_memory(data, buffer):
        raise VkcoreError(
            f"One method writes to {name}, and another reads a view of it that the module keeps. Index it there."
        )
    return place_of(data) == place_of(buffer)


def store_as_half_everywhere(graphs: Sequence[Graph], context: PassContext) -> None:
    """A buffer is stored as halves only if every method allows that. If one does not, all start again without it."""
    dtypes = {value: value.dtype for graph in graphs for value in graph.values()}
    buffers = [value for value in dtypes if value.mutable]
    names = {buffer.name for buffer in buffers if buffer.users}
    large = {value for graph in graphs for value in mark_large_operands(graph, context)}
    while True:
        for graph in graphs:
            store_as_half(graph, context, names, large)
        wide = {buffer.name for buffer in buffers if buffer.dtype == "float32"}
        if not any(buffer.name in wide and buffer.dtype != "float32" for buffer in buffers):
            return
        names -= wide
        for value, dtype in dtypes.items():
            value.dtype = dtype
