"""Finds the matrices of a graph that can be quantized, chooses their bits, and puts packed weights in their place."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vk_linear4bit.quantizer.rounding import is_in_range, usual_format
from vk_linear4bit.quantizer.storage import in_one_format
from vkcore.plugin import DEQUANTIZE, FLOATS, Graph, Node, PackedWeight, PassContext, Trait, Value

LINEAR, EMBEDDING = "aten.linear.default", "aten.embedding.default"
_LARGE_VOCABULARY = 16384
_HEAD_BITS = 5
_TOP_K = "aten.topk.default"
_SCORING = {f"aten.{name}.default" for name in ("_softmax", "sigmoid", "view", "_to_copy")}
_SCORING |= {"aten.add.Tensor", "aten.where.self"}
_MOST_EXPERTS, _ROUTING_STEPS = 1024, 6
_BUDGET = 5.05  # bits a weight over all matrices, which leaves a file's other contents room under 5.1


@dataclass(eq=False)
class Matrix:
    """A float weight, and the layers that read it. There are several if it is tied."""

    name: str
    data: np.ndarray
    bits: int
    layers: list[Node] = field(default_factory=list)

    @property
    def address(self) -> tuple[Any, ...]:
        return self.data.ctypes.data, self.data.shape, self.data.strides, self.data.dtype

    @property
    def is_table(self) -> bool:
        return any(node.op == EMBEDDING for node in self.layers)

    @property
    def inputs(self) -> tuple[Value, ...]:
        """What its linear layers multiply it with."""
        return tuple(node["input"] for node in self.layers if node.op == LINEAR)


def find_layers(graph: Graph, context: PassContext) -> list[Node]:
    return graph.find(LINEAR, EMBEDDING, *context.ops_with(Trait.PACKABLE_WEIGHT))


def find_families(graph: Graph, context: PassContext, bits: int, length: int) -> list[list[Matrix]]:
    """The matrices to quantize, grouped by their inputs. The report is told of each layer that must stay float."""
    found: dict[Any, Matrix] = {}  # Keyed by address, so that a tied weight is stored once.
    for node in find_layers(graph, context):
        weight = node["weight"]
        if weight.made_by(DEQUANTIZE):
            continue
        if _is_router(node):
            context.note("Routers stay float, since a small error would make them choose other experts.")
            continue
        if reason := _unfit(weight, length):
            context.note(f"{weight.name} stays float: {reason}.")
            continue
        matrix = Matrix(weight.name, weight.data, bits)
        found.setdefault(matrix.address, matrix).layers.append(node)
    if bits < _HEAD_BITS:
        _favor_heads(list(found.values()), length)
    families = defaultdict(list)
    for matrix in found.values():
        families[matrix.inputs or matrix].append(matrix)
    return list(families.values())


def pack_family(
    context: PassContext, pack: Callable[[Matrix], PackedWeight], family: list[Matrix]
) -> Sequence[PackedWeight]:
    """What `pack` makes of the matrices, in one format. A weight that several methods share is rounded once."""
    earlier = context.memo.get("quantize", {})
    return in_one_format([earlier[item.address][1] if item.address in earlier else pack(item) for item in family])


def install(graph: Graph, context: PassContext, family: list[Matrix], weights: Sequence[PackedWeight]) -> int:
    """Makes the layers read these weights, and returns how many layers there are."""
    earlier = context.memo.setdefault("quantize", {})  # Holding a matrix keeps its address from being reused.
    for matrix, weight in zip(family, weights, strict=True):
        value = weight.add_to(graph, matrix.name)
        earlier[matrix.address] = matrix.data, value.producer and PackedWeight.of_node(value.producer)
        for node in matrix.layers:
            graph.edit(node, args={"weight": value})
        if weight.format.bits == _HEAD_BITS:
            context.note(f"{matrix.name} has {_HEAD_BITS} bits, as the head of a large vocabulary.")
    return sum(len(matrix.layers) for matrix in family)


def _is_router(layer: Node) -> bool:
    """Whether the layer gives a few scores, of which the best are chosen for the rest of the model to use."""
    values, width = [layer.output], layer.output.shape[-1]
    if layer.op != LINEAR or not isinstance(width, int) or width > _MOST_EXPERTS:
        return False
    for _ in range(_ROUTING_STEPS):
        users = [user for value in values for user in value.users if user.outputs and user.op != LINEAR]
        if any(user.op == _TOP_K and user.outputs[1].users for user in users):
            return True
        values = [user.output for user in users if user.op in _SCORING]
    return False


def _unfit(weight: Value, length: int) -> str | None:
    if weight.data is None or weight.mutable:
        return "it is not a constant"
    if weight.dtype not in FLOATS or weight.rank != 2 or weight.data.size == 0:
        return f"it is {weight.dtype}{list(weight.shape)}, not a float matrix"
    if weight.data.shape[1] % length:
        return f"its {weight.shape[1]} columns are not whole groups of {length}"
    if not is_in_range(weight.data):
        return "it has elements that are not finite, or too large for float16 scales"
    return None


def _favor_heads(matrices: list[Matrix], length: int) -> None:
    """Gives another bit to each layer that scores a large vocabulary, if the budget allows.

    No later layer averages out its errors. It is known by having as many rows as an embedding table.
    """
    tables = {len(matrix.data) for matrix in matrices if matrix.is_table}
    heads = [
        item for item in matrices if item.inputs and len(item.data) in tables and len(item.data) >= _LARGE_VOCABULARY
    ]
    stored = sum(_usual_size(matrix, length) for matrix in matrices)
    stored += sum(head.data.size * (_HEAD_BITS - head.bits) for head in heads)
    if stored <= _BUDGET * sum(matrix.data.size for matrix in matrices):
        for head in heads:
            head.bits = _HEAD_BITS


def _usual_size(matrix: Matrix, length: int) -> int:
    """In bits."""
    rows, depth = matrix.data.shape
    format = usual_format(depth, matrix.bits, length)
    return 8 * rows * (format.code_bytes(depth) + format.scale_bytes(depth))
