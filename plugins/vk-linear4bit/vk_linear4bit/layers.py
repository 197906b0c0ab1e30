"""The pass that makes linear and embedding layers read their packed weights directly, and not a float copy."""

from typing import Any, cast

import numpy as np

from vk_linear4bit.ops import EMBEDDINGS, LINEARS, PLAIN_EMBEDDING, PLAIN_FORMATS, PLAIN_LINEAR
from vkcore.plugin import DEQUANTIZE, FLOATS, Graph, Node, PackedWeight, PassContext, Trait, Value, WeightFormat

_LINEAR, _EMBEDDING, _GATHER = "aten.linear.default", "aten.embedding.default", "aten.index_select.default"
_MM, _ADDMM, _PERMUTE, _CAST = "aten.mm.default", "aten.addmm.default", "aten.permute.default", "aten._to_copy.default"


def read_packed(graph: Graph, context: PassContext) -> int:
    _share_constants(graph)
    count, may_halve = 0, context.precision == "fp16"
    halves: dict[Value, Value] = {}
    for node in graph.find(_LINEAR, _EMBEDDING, _MM, _ADDMM):
        args, weight, result = _as_layer(graph, node, context.ops_with(Trait.RESHAPE))
        matrix, columns = _packed_source(weight)
        if matrix is None or (columns is not None and node.op == _EMBEDDING):
            continue
        if node.op != _EMBEDDING and may_halve and not ((held := PackedWeight.of_node(matrix)) and held.fits_half()):
            context.note(f"{matrix.output.name} may not fit float16, so it is unpacked to float32 on each call.")
            continue
        op, weight_args = _op_for(matrix, node.op == _EMBEDDING, halves)
        args |= weight_args
        added = []
        if columns is not None:  # Reordering the input's columns costs far less than reordering the weight's.
            x, order = args["input"], Value.constant(np.argsort(columns), f"{matrix['codes'].name}.order")
            added.append(Node(_GATHER, {"self": x, "dim": -1, "index": order}, (x.like(),)))
            args["input"] = added[0].output
        layer = Node(op, args, (result.like(),), scope=node.scope)
        if not context.refusal(layer):
            for new in (*added, layer):
                graph.insert(new)
            graph.replace(result, layer.output)
            graph.remove(result.producer or node)
            count += 1
    return count


def _op_for(matrix: Node, is_lookup: bool, halves: dict[Value, Value]) -> tuple[str, dict[str, Any]]:
    """The op that reads this weight, and the arguments that hold it. `halves` keeps tied scales one constant."""
    format, scales = WeightFormat.parse(matrix["format"]), matrix["scales"]
    if format not in PLAIN_FORMATS or matrix["table"] or not scales.is_constant:
        args = {"packed": matrix["codes"]} | {name: matrix[name] for name in ("scales", "table", "format")}
        return (EMBEDDINGS if is_lookup else LINEARS)[format.bits], args
    if scales not in halves:
        halves[scales] = scales.like(shape=(scales.shape[0], scales.shape[1] // 2), dtype="float16")
        halves[scales].data = np.ascontiguousarray(scales.data).view(np.float16)
    return PLAIN_EMBEDDING if is_lookup else PLAIN_LINEAR, {"packed": matrix["codes"], "scales": halves[scales]}


def _share_constants(graph: Graph) -> None:
    """Makes a tied weight one constant, and equal tables one, so that layers with the same table can be merged."""
    shared: dict[Any, Value] = {}
    for node in graph.find(DEQUANTIZE):
        for name in ("codes", "scales", "table"):
            if (value := node[name]) and value.is_constant:
                data = value.data
                key = data.tobytes() if name == "table" else (data.ctypes.data, data.shape, data.strides)
                graph.edit(node, args={name: shared.setdefault(key, value)})


def _as_layer(graph: Graph, node: Node, reshapes: frozenset[str]) -> tuple[dict[str, Any], Value | None, Value]:
    """The layer's arguments other than its weight, the weight if the node is a layer, and the layer's result."""
    if node.op == _EMBEDDING:
        return {"indices": node["indices"]}, node["weight"], node.output
    if node.op == _LINEAR:
        return {"input": node["input"], "bias": node["bias"]}, node["weight"], node.output
    x, bias = (node["self"], None) if node.op == _MM else (node["mat1"], node["self"])
    turn = _before_casts(node["mat2"]).made_by(_PERMUTE)
    if not turn or turn["dims"][0] % 2 != 1 or (node.op == _ADDMM and (node["beta"], node["alpha"]) != (1, 1)):
        return {}, None, node.output
    x, result = graph.unflattened(x, node.output, reshapes)
    return {"input": x, "bias": bias}, turn.source, result


def _packed_source(weight: Value | None) -> tuple[Node | None, np.ndarray | None]:
    """The node that unpacks `weight`, and the order in which `weight` has that node's columns if it is another."""
    if weight is None:
        return None, None
    weight, columns = _before_casts(weight), None
    if (gather := weight.made_by(_GATHER)) and weight.rank == 2 and gather["dim"] % 2 and gather["index"].is_constant:
        weight, columns = _before_casts(gather.source), gather["index"].data
        if not np.array_equal(np.sort(columns, axis=None), np.arange(cast(int, weight.shape[1]))):
            return None, None
    return weight.made_by(DEQUANTIZE), columns


def _before_casts(value: Value) -> Value:
    """A model in half precision rounds its weights. The kernels use them unrounded, which is only more exact."""
    while (step := value.made_by(_CAST)) and value.dtype in FLOATS and step.source.dtype in FLOATS:
        value = step.source
    return value
