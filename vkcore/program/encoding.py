"""A Program as the tables of schema.fbs, and back."""

import math
from collections.abc import Callable
from dataclasses import asdict
from enum import IntEnum
from typing import Any

import numpy as np

from vkcore.program.arrays import is_filled
from vkcore.program.contents import DEFAULT_METHOD, CompiledMethod, Contents, PluginUse
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Dim, Epilogue, Graph, Node, Norm, Value
from vkcore.program.signature import Binding, BufferSize, Signature, Symbol, Tree

Table = dict[str, Any]
Kind = IntEnum("Kind", "NULL VALUE BOOL INT FLOAT TEXT TUPLE COMPLEX", start=0)


def to_tables(program: Contents, place_blob: Callable[[np.ndarray], Table]) -> Table:
    """`place_blob` stores an array in the data section, and returns the table that says where it is."""
    first, *others = (_method_to_table(method, place_blob) for method in program.compiled_methods)
    return first | {
        "precision": program.precision,
        "plugins": [asdict(plugin) for plugin in program.plugins],
        "disabled": program.disabled,
        "notes": program.notes,
        "other_methods": others,
        "metadata": [{"key": key, "value": value} for key, value in sorted(program.metadata.items())],
    }


def _method_to_table(method: CompiledMethod, place_blob: Callable[[np.ndarray], Table]) -> Table:
    name, graph, signature = method
    values = list(dict.fromkeys([*(symbol.value for symbol in signature.symbols), *graph.values()]))
    index = {value: position for position, value in enumerate(values)}

    def arg(item: Any) -> Table:
        if isinstance(item, Value):
            return {"kind": Kind.VALUE, "integer": index[item]}
        if isinstance(item, int | np.integer):
            return {"kind": Kind.BOOL if isinstance(item, bool) else Kind.INT, "integer": int(item)}
        if isinstance(item, float | np.floating):
            return {"kind": Kind.FLOAT, "real": float(item)}
        if isinstance(item, str):
            return {"kind": Kind.TEXT, "text": item}
        if isinstance(item, tuple):
            return {"kind": Kind.TUPLE, "items": [arg(part) for part in item]}
        if isinstance(item, complex):
            return {"kind": Kind.COMPLEX, "items": [arg(item.real), arg(item.imag)]}
        if item is None:
            return {"kind": Kind.NULL}
        raise TypeError(f"an argument of type {type(item).__name__} cannot be stored")

    def size(dim: int | Dim) -> Table:
        if isinstance(dim, Dim):
            return {"number": dim.example, "expr": dim.expr, "from_data": dim.example is None}
        return {"number": dim}

    def tree(item: Tree) -> Table:
        children, keys = [tree(child) for child in item.children], [arg(key) for key in item.keys]
        return {"kind": item.kind, "children": children, "keys": keys, "content": arg(item.content)}

    return {
        "values": [
            {
                "name": value.name,
                "dtype": value.dtype,
                "shape": [size(dim) for dim in value.shape],
                "is_scalar": value.is_scalar,
                "size": value.size and size(value.size),
                "is_mutable": value.mutable,
                "data": None if value.data is None else place_blob(_stored(value.data, value.dtype)),
            }
            for value in values
        ],
        "nodes": [
            vars(node)
            | {
                "args": [arg(item) for item in node.args],
                "outputs": [index[value] for value in node.outputs],
                "norm": node.norm and arg(node.norm),
                "epilogue": node.epilogue and arg(node.epilogue),
            }
            for node in graph.nodes
        ],
        "inputs": [index[value] for value in graph.inputs],
        "outputs": [index[value] for value in graph.outputs],
        "updates": [{"target": index[target], "value": index[value]} for target, value in graph.updates.items()],
        "parameters": tree(signature.parameters),
        "positions": signature.positions,
        "results": tree(signature.results),
        "symbols": [{"value": index[s.value], "low": arg(s.low), "high": arg(s.high)} for s in signature.symbols],
        "bindings": [binding._asdict() for binding in signature.bindings],
        "name": name,
        "buffer_sizes": [size._asdict() for size in signature.buffer_sizes],
    }


def _stored(data: np.ndarray, dtype: str) -> np.ndarray:
    """Narrow data saves little in a small tensor, and reading any bfloat16 costs the import of ml_dtypes."""
    return data.astype(NUMPY[dtype], copy=False) if data.size <= 1 << 16 and not is_filled(data) else data


def from_tables(root: Table, data: np.ndarray) -> Contents:
    """Senseless tables raise ValueError, TypeError or LookupError. `data` is the data section, as bytes."""
    (name, graph, signature), *others = (_method_from_table(table, data) for table in (root, *root["other_methods"]))
    plugins = tuple(PluginUse(**table) for table in root["plugins"])
    metadata = {table["key"]: table["value"] for table in root["metadata"]}
    disabled, notes = tuple(root["disabled"]), tuple(root["notes"])
    return Contents(graph, signature, root["precision"], plugins, disabled, notes, name, tuple(others), metadata)


def _method_from_table(root: Table, data: np.ndarray) -> CompiledMethod:
    values = [_value(table, data) for table in root["values"]]

    def arg(table: Table | None) -> Any:
        if table is None:
            return None
        match Kind(table["kind"]):
            case Kind.VALUE if table["integer"] >= 0:
                return values[table["integer"]]
            case Kind.BOOL:
                return bool(table["integer"])
            case Kind.INT:
                return table["integer"]
            case Kind.FLOAT:
                return table["real"]
            case Kind.TEXT:
                return table["text"]
            case Kind.TUPLE:
                return tuple(map(arg, table["items"]))
            case Kind.COMPLEX:
                return complex(*map(arg, table["items"]))
            case Kind.NULL:
                return None
        raise ValueError("an argument names a value that does not exist")

    def tree(table: Table | None) -> Tree:
        if table is None:
            raise ValueError("it has no signature")
        children, keys = tuple(map(tree, table["children"])), tuple(map(arg, table["keys"]))
        return Tree(table["kind"], children, keys, arg(table["content"]))

    graph = Graph()
    graph.inputs = [values[index] for index in root["inputs"]]
    graph.outputs = [values[index] for index in root["outputs"]]
    graph.updates = {values[table["target"]]: values[table["value"]] for table in root["updates"]}
    for table in root["nodes"]:
        parts = {
            "args": tuple(map(arg, table["args"])),
            "outputs": tuple(values[index] for index in table["outputs"]),
            "norm": table["norm"] and Norm(*arg(table["norm"])),
            "epilogue": table["epilogue"] and Epilogue(*arg(table["epilogue"])),
        }
        graph.append(Node(**table | parts))
    signature = Signature(
        tree(root["parameters"]),
        tuple(root["positions"]),
        tree(root["results"]),
        tuple(Symbol(values[table["value"]], arg(table["low"]), arg(table["high"])) for table in root["symbols"]),
        tuple(Binding(**table) for table in root["bindings"]),
        tuple(BufferSize(**table) for table in root["buffer_sizes"]),
    )
    return CompiledMethod(root["name"] or DEFAULT_METHOD, graph, signature)


def _dim(table: Table) -> Dim:
    return Dim(table["expr"], None if table["from_data"] else table["number"])


def _value(table: Table, data: np.ndarray) -> Value:
    sizes = table["shape"]
    value = Value(
        table["dtype"],
        tuple(_dim(size) if size["expr"] else size["number"] for size in sizes),
        table["name"],
        mutable=table["is_mutable"],
        is_scalar=table["is_scalar"],
        size=table["size"] and _dim(table["size"]),
    )
    if blob := table["data"]:
        dtype, shape = NUMPY[blob["dtype"]], [size["number"] for size in sizes]
        end = blob["offset"] + blob["count"] * dtype.itemsize
        if end > len(data) or blob["offset"] % dtype.itemsize or blob["count"] not in (1, math.prod(shape)):
            raise ValueError(f"the data of {value.name!r} lies outside the file or does not fit its shape")
        elements = data[blob["offset"] : end].view(dtype)
        value.data = np.broadcast_to(elements[0], shape) if blob["count"] == 1 else elements.reshape(shape)
    return value
