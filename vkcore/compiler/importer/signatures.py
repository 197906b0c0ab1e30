"""Makes the Signature of an exported program: how its arguments and results nest, and its dynamic sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch

from vkcore.compiler.capture.objects import Opened
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer.sizes import Sizes
from vkcore.errors import VkcoreError
from vkcore.program.graph import Graph, Value
from vkcore.program.signature import Binding, Signature, Symbol, Tree


def make_signature(
    traced: Traced, leaves: list[tuple[Any, Any]], graph: Graph, sizes: Sizes
) -> Callable[[list[Any]], Signature]:
    """Defines the dynamic sizes from (input, example) pairs. Returns a function that takes the results and finishes."""
    symbols: dict[Any, Symbol] = {}
    bindings = []
    bounds: tuple[int | None, int | None]
    for value, example in leaves:
        if not isinstance(value, Value):
            continue
        for axis, size in enumerate(example.shape) if isinstance(example, torch.Tensor) else [(-1, example)]:
            if not isinstance(size, torch.SymInt):
                continue
            if size.node.expr.is_number:
                # This is an int input that tracing pinned to one value.
                symbol, scale, offset, bounds = sympy.Dummy(), 1, 0, (int(size.node.expr),) * 2
                if axis >= 0:
                    continue
            else:
                symbol, scale, offset = _linear(size.node.expr, value.name)
                bounds = sizes.bounds(symbol)
                if not traced.exact_bounds and bounds[0] == 2:
                    bounds = (0, bounds[1])
            if symbol not in symbols:
                hint = size.node.hint
                dim = sizes.named(symbol, None if hint is None else (hint - offset) // scale)
                sizes.known[symbol] = Value("int", name=dim.expr, is_scalar=True, size=dim)
                symbols[symbol] = Symbol(sizes.known[symbol], *bounds)
            bindings.append(Binding(graph.inputs.index(value), axis, list(symbols).index(symbol), scale, offset))

    call = traced.program.call_spec
    args, kwargs = _tree(call.in_spec, (item for item, _ in leaves)).children
    names = traced.positions
    if names is None:
        names = list(traced.program.module_call_graph[0].signature.forward_arg_names or ())
    names = names + [f"args[{index}]" for index in range(len(names), len(args.children))]
    parameters = Tree("dict", args.children + kwargs.children, (*names[: len(args.children)], *kwargs.keys))

    def finish(results: list[Any]) -> Signature:
        outputs = _tree(call.out_spec, iter(results), is_result=True)
        return Signature(parameters, tuple(names), outputs, tuple(symbols.values()), tuple(bindings))

    return finish


def _linear(expr: Any, name: str) -> tuple[Any, int, int]:
    """Writes a size as `symbol * scale + offset`, and returns those three."""
    offset, term = expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if not (symbol.is_Symbol and scale.is_Integer and scale > 0):
        raise VkcoreError(
            f"A size of input {name} is {expr}, which is not linear in one Dim. Give it a Dim of its own."
        )
    return symbol, int(scale), int(offset)


def _tree(spec: Any, leaves: Iterator[Any], is_result: bool = False) -> Tree:
    if spec.is_leaf():
        item = next(leaves)
        return Tree("leaf") if isinstance(item, Value) else Tree("literal", content=item)
    children = tuple(_tree(spec.child(index), leaves, is_result) for index in range(spec.num_children))
    kind, context = spec.type, spec.context
    if kind is Opened:
        tree_kind, name, keys = context
        return Tree(tree_kind, children, keys, name)
    fields = getattr(context if isinstance(context, type) else kind, "_fields", None) or getattr(
        kind, "__match_args__", None
    )
    if isinstance(context, type) or (issubclass(kind, tuple) and fields):
        return Tree(
            "namedtuple", children, tuple(fields or ()), (context if isinstance(context, type) else kind).__name__
        )
    if issubclass(kind, tuple | list):
        return Tree("tuple" if issubclass(kind, tuple) else "list", children)
    # A dataclass's context is [fields, fields that are None], and a defaultdict's is [factory, keys].
    candidates = [context, *(context if isinstance(context, list | tuple) else ())]
    for keys in candidates:
        if (
            isinstance(keys, list)
            and len(keys) == len(children)
            and all(isinstance(key, str | int | tuple) for key in keys)
        ):
            is_plain = kind.__module__ in ("builtins", "collections", "torch.fx.immutable_collections")
            if is_plain:
                return Tree("dict", children, tuple(keys))
            absent = [name for name in getattr(kind, "__dataclass_fields__", ()) if is_result and name not in keys]
            return Tree("record", children, tuple(keys), (kind.__name__, *absent) if absent else kind.__name__)
    raise VkcoreError(
        f"The model takes or returns a {kind.__name__}. Use tuples, lists, dicts or dataclasses of tensors."
    )
