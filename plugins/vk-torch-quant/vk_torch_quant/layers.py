"""The pass that finds layers whose weights are dequantized in the graph, and gives them packed weights."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from vk_torch_quant.coded import Coded, Unfit
from vk_torch_quant.constants import CAST, Constants, is_float8, size_of
from vk_torch_quant.cpu_int4 import CPU_INT4, read_cpu_int4
from vk_torch_quant.reading import DIV, MUL, Reader
from vkcore.plugin import FLOATS, Graph, Node, PassContext, Trait, Value

_LINEAR, _EMBEDDING, _CONVOLUTION = "aten.linear.default", "aten.embedding.default", "aten.convolution.default"
_MM, _ADDMM, _BMM = "aten.mm.default", "aten.addmm.default", "aten.bmm.default"
_INDEX, _INDEX_SELECT = "aten.index.Tensor", "aten.index_select.default"
# The arguments of each op that may be a weight.
_WEIGHTS = {
    **dict.fromkeys((_LINEAR, _EMBEDDING, _CONVOLUTION), ("weight",)),
    **dict.fromkeys((_MM, _BMM), ("mat2", "self")),
    **dict.fromkeys((_INDEX, _INDEX_SELECT), ("self",)),
    _ADDMM: ("mat2", "mat1"),
}
_MOST_CODES_IN_A_WORD = 16
_NAMES_SHOWN = 3


def pack_layers(graph: Graph, context: PassContext) -> int:
    layers = _Layers(graph, context)
    widened: dict[str, dict[str, None]] = defaultdict(dict)
    count = 0
    for node in graph.find(*_WEIGHTS, CPU_INT4):
        if node not in graph or node.output in layers.constants or not (weight := layers.weight_of(node)):
            continue
        try:
            layers.rewrite(node, weight)
            count += 1
        except Unfit as error:
            widened[str(error)][layers.name_of(weight)] = None
    if count:
        # Tracing has proved these, and they would keep the float weights alive.
        for node in graph.find("aten._assert_tensor_metadata.default"):
            if node.source in layers.constants:
                graph.remove(node)
    for reason, names in widened.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        context.note(f"Widened to floats, as {reason}: {', '.join(list(names)[:_NAMES_SHOWN])}{more}.")
    return count


class _Layers:
    def __init__(self, graph: Graph, context: PassContext) -> None:
        self.constants = Constants(graph)
        self._graph, self._precision, self._reshapes = graph, context.precision, context.ops_with(Trait.RESHAPE)
        self._reader = Reader(self.constants, self._reshapes)
        self._packed: dict[Any, Value] = {}  # So that a weight that several layers read is stored once.

    def weight_of(self, node: Node) -> Value | None:
        """The argument that is made of codes, if there is one."""
        if node.op == CPU_INT4:
            return node["mat2"] if all(node[name] in self.constants for name in ("mat2", "qScaleAndZeros")) else None
        for weight in (self._operand(node, name) for name in _WEIGHTS[node.op]):
            count = self.constants.code_count(weight)
            is_float = weight.dtype in FLOATS or is_float8(weight)
            # A few integers may also make a large table, such as a mask, which is no quantized weight.
            if count and is_float and weight.rank > 1 and 0 < size_of(weight) <= count * _MOST_CODES_IN_A_WORD:
                return weight
        return None

    def name_of(self, weight: Value) -> str:
        return (self.constants.origin(weight) or weight).name

    def rewrite(self, node: Node, weight: Value) -> None:
        if node.op == _CONVOLUTION:
            raise Unfit("convolutions have no kernel for packed weights")
        if weight.rank != 2:
            raise Unfit("it is not a single matrix")
        if node.op in (_EMBEDDING, _INDEX, _INDEX_SELECT):
            self._rewrite_lookup(node, weight)
        elif node.op == CPU_INT4:
            coded = read_cpu_int4(*map(self.constants.evaluate, (weight, node["qScaleAndZeros"])))
            matrix = coded.pack().add_to(self._graph, self.name_of(weight))
            self._replace(node.output, self._linear(node.source, matrix))
        else:
            self._rewrite_product(node, weight)

    def _rewrite_lookup(self, node: Node, weight: Value) -> None:
        if node.op == _EMBEDDING:
            indices = node["indices"]
        elif node.op == _INDEX_SELECT and node["dim"] in (0, -2) and node["index"].rank == 1:
            indices = node["index"]
        elif node.op == _INDEX and len(node["indices"]) == 1 and node["indices"][0].dtype in ("int32", "int64"):
            indices = node["indices"][0]
        else:
            raise Unfit("it is indexed otherwise than by rows")
        results = [node.output]
        if is_float8(weight):  # No kernel picks float8 rows, so the lookup takes over the casts that follow it.
            readers = [user for user in node.output.users if user.outputs]
            if self._graph.leaves(node.output) or any(user.op != CAST for user in readers):
                raise Unfit("its rows are used as float8")
            results = [user.output for user in readers]
        matrix = self._matrix(weight, False, None, node.output.dtype)
        if node.op == _INDEX:  # Indexing counts negative rows from the end, where an embedding refuses them.
            is_negative = self._graph.add("aten.lt.Scalar", (indices, 0), indices.like(dtype="bool"))
            wrapped = self._graph.add("aten.add.Tensor", (indices, weight.shape[0], 1), indices.like())
            indices = self._graph.add("aten.where.self", (is_negative, wrapped, indices), indices.like())
        rows = self._graph.add(_EMBEDDING, (matrix, indices, -1, False, False), node.output.like(dtype="float32"))
        for result in results:
            self._replace(result, rows)

    def _rewrite_product(self, node: Node, weight: Value) -> None:
        name = next(name for name in _WEIGHTS[node.op] if self._operand(node, name) is weight)
        is_right = name in ("weight", "mat2")
        has_bias = node.op == _ADDMM or (node.op == _LINEAR and node["bias"] is not None)
        scaling = self._scaling_after(node.output) if is_right and not has_bias else None
        matrix = self._cast(self._matrix(weight, name == "mat2", scaling, node.output.dtype), node[name].dtype)
        if scaling:
            self._graph.replace(scaling.output, next(x for x in scaling.inputs if x not in self.constants))
        if name == "self":
            self._replace(node.output, self._swapped(self._linear(self._swapped(node["mat2"]), matrix)))
        elif node.op == _BMM:
            self._replace(node.output, self._linear(node["self"], matrix))
        else:
            self._graph.edit(node, args={name: self._swapped(matrix) if name == "mat2" else matrix})

    def _scaling_after(self, product: Value) -> Node | None:
        """The node that scales each feature of the product. Unscaled, the product could overflow float16."""
        value = product
        while (user := self._graph.sole_user(value)) and user.op in self._reshapes:
            value = user.output
        if not user or user.op not in MUL + DIV or value.shape[-1:] != product.shape[-1:]:
            return None
        scale: Any = user["other"] if user["self"] is value else user["self"] if user.op in MUL else None
        is_fixed = type(scale) in (int, float) or (scale in self.constants and set(scale.shape[:-1]) <= {1})
        return user if is_fixed and (user.output.shape, user.output.dtype) == (value.shape, value.dtype) else None

    def _matrix(self, weight: Value, is_transposed: bool, scaling: Node | None, dtype: str) -> Value:
        """The packed weight of a layer that computes in `dtype`, with a row for each feature."""
        while (turn := weight.made_by("aten.permute.default")) and [axis % 2 for axis in turn["dims"]] == [1, 0]:
            weight, is_transposed = turn.source, not is_transposed
        key = weight, is_transposed, scaling
        if key not in self._packed:
            coded = self._reader.read(weight)
            # A packed weight is never rounded. That is lost in a layer's own rounding only if the layer is as coarse.
            if coded.roundings and dtype == "float32" and self._precision != "fp16":
                raise Unfit(f"it is rounded to {min(coded.roundings)} for a float32 layer")
            coded = coded.rearranged(np.transpose) if is_transposed else coded
            coded = self._scaled(coded, scaling) if scaling else coded
            self._packed[key] = coded.pack().add_to(self._graph, self.name_of(weight))
        return self._packed[key]

    def _scaled(self, coded: Coded, scaling: Node) -> Coded:
        scale = scaling["self"] if scaling["self"] in self.constants else scaling["other"]
        column = self.constants.evaluate(scale).reshape(-1, 1)
        return coded.times(column) if scaling.op in MUL else coded.over(column)

    def _operand(self, node: Node, name: str) -> Value:
        """An argument, or the one matrix that `matmul` repeated for each item of a batch to make it."""
        inner = value = node[name]
        while node.op == _BMM and inner.rank > 2 and (view := inner.made_by(*self._reshapes, "aten.expand.default")):
            if view.source.shape[-2:] != value.shape[-2:]:
                break
            inner = view.source
        return inner if inner.rank == 2 else value

    def _linear(self, x: Value, matrix: Value) -> Value:
        result = x.like(shape=(*x.shape[:-1], matrix.shape[0]))
        return self._graph.add(_LINEAR, (x, self._cast(matrix, x.dtype), None), result)

    def _swapped(self, x: Value) -> Value:
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        return self._graph.add("aten.permute.default", (x, order), x.like(shape=[x.shape[axis] for axis in order]))

    def _cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self._graph.add(CAST, (x, dtype, False), x.like(dtype=dtype))

    def _replace(self, old: Value, new: Value) -> None:
        self._graph.replace(old, self._cast(new, old.dtype))
