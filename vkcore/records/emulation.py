"""The base of passes that bring a dtype which kernels lack to the GPU, as tensors of dtypes that they have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from vkcore.program.graph import Graph, Node, Value, map_values
from vkcore.program.op_names import ATEN_RESHAPES, reported_name
from vkcore.records.context import PassContext

Parts = tuple[Value, ...]

# These ops only move elements, so they can act on each part alone. The names are the arguments that they move.
_PICKS = (
    "alias.default as_strided.default diagonal.default expand.default flip.default gather.default index.Tensor "
    "index_select.default permute.default repeat.default select.int slice.Tensor split_with_sizes.default "
    "unfold.default reflection_pad1d.default reflection_pad2d.default reflection_pad3d.default "
    "replication_pad1d.default replication_pad2d.default replication_pad3d.default"
)
_SCATTERS = (
    "copy.default as_strided_scatter.default diagonal_scatter.default scatter.src select_scatter.default "
    "slice_scatter.default"
)
_MOVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys([*ATEN_RESHAPES, *(f"aten.{name}" for name in _PICKS.split())], ("self",)),
    **{f"aten.{name}": ("self", "src") for name in _SCATTERS.split()},
    "aten.cat.default": ("tensors",),
    "aten.embedding.default": ("weight",),
    "aten.where.self": ("self", "other"),
}


class Emulation(ABC):
    """Replaces each tensor of `dtype` with its parts: tensors of the same shape, in dtypes that kernels take.

    A subclass says how to compute on parts. Ops that only move elements need no rule. Nodes that hand such tensors to
    one another form a region, which is rewritten only if plugins take all of what it becomes. Otherwise it stays in
    PyTorch as a whole, and the report says why.

    Give `rewrite` to a Pass of the phase "lower". A method raises NotImplementedError for what it cannot do, with
    the cause if that is not the op itself.
    """

    dtype: ClassVar[str]

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self.graph, self.context = graph, context
        self._constants: dict[Value, Parts] = {}
        self._computed: dict[Value, Parts] = {}  # within the present region

    @abstractmethod
    def split_array(self, array: np.ndarray) -> Sequence[np.ndarray]:
        """The parts of a constant of `dtype`."""

    @abstractmethod
    def convert(self, value: Value) -> Parts:
        """The parts of a tensor of another dtype, once it is cast to `dtype`."""

    @abstractmethod
    def compute(self, node: Node) -> Parts | Value:
        """Adds nodes for a node that has one result. Returns that result, or its parts if it is of `dtype`."""

    def split(self, value: Value) -> Parts:
        """The parts of an input or mutable buffer of `dtype`."""
        raise NotImplementedError(f"{value.name} is an input or a buffer of that dtype")

    def join(self, parts: Parts, like: Value) -> Value:
        """The tensor of `dtype` that has these parts, for a result or a buffer's next value."""
        raise NotImplementedError("one of their results is needed in that dtype")

    def parts(self, value: Value) -> Parts:
        """The parts of any tensor that the node in hand reads, cast to `dtype` if need be."""
        if value in self._computed:
            return self._computed[value]
        if value.data is None or value.mutable:
            return self.split(value) if value.dtype == self.dtype else self.convert(value)
        if value not in self._constants:
            arrays = self.split_array(value.data.astype(self.dtype, copy=False))
            self._constants[value] = tuple(Value.constant(x, f"{value.name}.{at}") for at, x in enumerate(arrays))
        return self._constants[value]

    def on_each_part(self, node: Node, names: Sequence[str]) -> list[Parts]:
        """Repeats the node for each part of the named arguments. Returns the parts of each of its results."""
        named = {name: node[name] for name in names}
        parts: dict[Value, Parts] = {}
        map_values(list(named.values()), lambda value: parts.setdefault(value, self.parts(value)))
        copies = []
        for chosen in zip(*parts.values(), strict=True):
            pick = dict(zip(parts, chosen, strict=True)).__getitem__
            args = {name: map_values(arg, pick) for name, arg in named.items()}
            outputs = tuple(value.like(dtype=chosen[0].dtype) for value in node.outputs)
            copies.append(self.graph.insert(node.copy(args=args, outputs=outputs)).outputs)
        return list(zip(*copies, strict=True))

    @classmethod
    def rewrite(cls, graph: Graph, context: PassContext) -> int:
        """Returns how many regions it rewrote."""
        emulation = cls(graph, context)
        return sum(map(emulation._rewrite, emulation._regions()))

    def _regions(self) -> list[list[Node]]:
        """Each has its producers first. Checks belong to none, since they have no results."""
        nodes = [node for node in self.graph.nodes if node.outputs]
        leaders = {node: node for node in nodes if any(x.dtype == self.dtype for x in (*node.inputs, *node.outputs))}

        def leader_of(node: Node) -> Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        for node in leaders:
            for value in node.inputs:
                if value.dtype == self.dtype and value.producer:
                    leaders[leader_of(value.producer)] = leader_of(node)
        regions: dict[Node, list[Node]] = {}
        for node in leaders:
            regions.setdefault(leader_of(node), []).append(node)
        return list(regions.values())

    def _rewrite(self, region: list[Node]) -> bool:
        """Nothing is replaced until all has succeeded. What a failure leaves is dropped, as nothing reads it."""
        graph, self._computed = self.graph, {}
        replacements: dict[Value, Value] = {}
        for node in region:
            count = len(graph)
            try:
                replacements |= self._emulate(node)
                added = graph.newest(len(graph) - count)
                if any(map(self.context.refusal, added)):
                    raise NotImplementedError
            except NotImplementedError as error:
                cause = str(error) or f"no enabled plugin runs {reported_name(node.op)} on that dtype"
                self.context.note(f"Connected {self.dtype} ops stay in PyTorch together, because {cause}.")
                return False
            for new in added:
                new.scope = node.scope
        for old, new_value in reversed(replacements.items()):  # A replacement may be an earlier result of the region.
            graph.replace(old, new_value)
        return True

    def _emulate(self, node: Node) -> dict[Value, Value]:
        """Returns a replacement for each result that is needed outside the region."""
        is_move = node.op in _MOVES and node.output.dtype == self.dtype
        if not is_move and len(node.outputs) > 1:
            raise NotImplementedError
        results: Sequence[Any] = self.on_each_part(node, _MOVES[node.op]) if is_move else [self.compute(node)]
        replacements = {}
        for value, result in zip(node.outputs, results, strict=True):
            if value.dtype != self.dtype:
                replacements[value] = result
                continue
            self._computed[value] = result
            if self.graph.leaves(value) or not all(user.outputs for user in value.users):
                replacements[value] = self.join(result, value)
        return replacements
