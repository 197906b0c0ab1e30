"""Checks that a program is well formed. Whether each op's arguments fit it is checked against its plugin, at load."""

from vkcore.program.contents import Contents
from vkcore.program.dtypes import FLOATS, NAMES, NUMPY
from vkcore.program.graph import Dim, Graph, Value, values_in
from vkcore.program.signature import TREE_KINDS, Signature, Tree

MAX_RANK = 32
MAX_NESTING = 32  # of a call's arguments and results
MAX_DATA_BYTES = 1 << 40  # of one constant or buffer


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def validate(program: Contents) -> None:
    """Raises ValueError naming the first fault."""
    _require(program.precision in ("fp32", "fp16"), f"unknown precision {program.precision!r}")
    methods = program.compiled_methods
    _require(len({method.name for method in methods}) == len(methods), "two methods have one name")
    types: dict[str, object] = {}
    for _, graph, signature in methods:
        values = graph.values()
        _check_graph(graph, signature, values)
        buffers = [value for value in values if value.mutable]
        _require(len({value.name for value in buffers}) == len(buffers), "two buffers have one name")
        for value in buffers:
            own = value.dtype, signature.shape_by_name(value)
            _require(types.setdefault(value.name, own) == own, f"the methods disagree about buffer {value.name!r}")


def _check_graph(graph: Graph, signature: Signature, values: list[Value]) -> None:
    defined: set[Value] = set()

    def define(value: Value) -> None:
        _require(value not in defined and value.data is None, f"{value.name!r} is defined twice")
        defined.add(value)

    def use(value: Value) -> None:
        _require(value in defined or value.data is not None, f"{value.name!r} is used but never defined")

    for value in (*graph.inputs, *(symbol.value for symbol in signature.symbols)):
        define(value)
    for node in graph.nodes:
        _require(node.place in ("gpu", "host", "cpu"), f"{node.op} has no place to run")
        for value in node.inputs:
            use(value)
        for value in node.outputs:
            define(value)
    for value in (*graph.outputs, *graph.updates.values()):
        use(value)
    for value in values:
        _check_value(value)
    for target, value in graph.updates.items():
        _require(target.mutable or target in graph.inputs, f"{target.name!r} is updated but is not mutable")
        _require(not target.is_scalar and not value.is_scalar, f"the update of {target.name!r} is not a tensor")
    _check_signature(graph, signature)


def _check_value(value: Value) -> None:
    if value.is_scalar:
        _require(value.dtype in ("int", "float", "bool") and value.data is None, f"{value.name!r} is no scalar")
        _require(not value.shape, f"the scalar {value.name!r} has a shape")
    else:
        _require(value.dtype in NUMPY, f"{value.name!r} has the unknown dtype {value.dtype!r}")
    _require(value.rank <= MAX_RANK, f"{value.name!r} has more than {MAX_RANK} dimensions")
    _require(all(isinstance(dim, Dim) or dim >= 0 for dim in value.shape), f"{value.name!r} has a negative size")
    _require(value.data is not None or not value.mutable, f"buffer {value.name!r} has no data")
    if value.data is not None:
        _require(value.data.nbytes <= MAX_DATA_BYTES, f"{value.name!r} is larger than 1 TiB")
        stored = NAMES[value.data.dtype]
        shape = tuple(dim.example if value.mutable and isinstance(dim, Dim) else dim for dim in value.shape)
        _require(value.data.shape == shape, f"the data of {value.name!r} does not fit its shape")
        _require(stored == value.dtype or {stored, value.dtype} <= FLOATS, f"{value.name!r} holds {stored} data")


def _check_tree(tree: Tree, depth: int = 0) -> None:
    _require(depth <= MAX_NESTING, f"its arguments or results are nested more than {MAX_NESTING} deep")
    _require(tree.kind in TREE_KINDS, f"unknown container {tree.kind!r}")
    _require(tree.kind not in ("leaf", "literal") or not tree.children, "a leaf has children")
    _require(not any(values_in((tree.keys, tree.content))), "a key or literal is not plain data")
    if tree.kind in ("dict", "namedtuple", "record", "object"):
        fit = len(set(tree.keys)) == len(tree.keys) == len(tree.children)
        _require(fit, "a container's keys do not match its items")
    for child in tree.children:
        _check_tree(child, depth + 1)


def _check_signature(graph: Graph, signature: Signature) -> None:
    _check_tree(signature.parameters)
    _check_tree(signature.results)
    _require(signature.parameters.kind == "dict", "the parameters have no names")
    _require(all(isinstance(key, str) for key in signature.parameters.keys), "a parameter's name is not text")
    _require(signature.parameters.count_leaves() == len(graph.inputs), "the signature does not match the inputs")
    _require(signature.results.count_leaves() == len(graph.outputs), "the signature does not match the outputs")
    for symbol in signature.symbols:
        _require(symbol.value.is_scalar and symbol.value.dtype == "int", "a dynamic size is not an integer")
        _require(all(bound is None or type(bound) is int for bound in symbol[1:]), "a bound is not an integer")
    for binding in signature.bindings:
        value = graph.inputs[binding.input]
        _require(binding.axis == -1 if value.is_scalar else 0 <= binding.axis < value.rank, "a size has no axis")
        _require(value.dtype not in ("float", "bool") or not value.is_scalar, "a dynamic size is not an integer")
        _require(binding.scale > 0, "a dynamic size has no scale")
    bound = {binding.symbol for binding in signature.bindings} | {size.symbol for size in signature.buffer_sizes}
    _require(bound == set(range(len(signature.symbols))), "a dynamic size comes from no input")
