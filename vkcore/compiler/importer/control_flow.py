"""Turns `torch.cond` and `map` into straight-line graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from vkcore.compiler.importer.builder import Builder
from vkcore.errors import VkcoreError
from vkcore.program import aten
from vkcore.program.dtypes import INTEGERS
from vkcore.program.graph import Dim, Node, Value, map_values

Inline = Callable[[Any, Any], tuple[Any, ...]]  # imports a subgraph with these arguments, and returns its results
_WHERE, _SCALAR = "aten.where.self", "aten.scalar_tensor.default"
_DIVISIONS = ("aten.div.", "aten.remainder.", "aten.fmod.")


def flatten(builder: Builder, inline: Inline, node: Any) -> tuple[Any, ...]:
    name = node.target.name()
    if name == "cond":
        return _cond(builder, inline, *node.args)
    if name == "map_impl":
        return _map(builder, inline, *node.args)
    raise VkcoreError(f"The model uses {name}, which is not supported. Write it as a Python loop, or with torch.cond.")


def _cond(
    builder: Builder, inline: Inline, predicate: Any, then: Any, otherwise: Any, operands: Sequence[Any]
) -> tuple[Any, ...]:
    """Both branches run, and the predicate picks between their results."""
    condition, operands = builder.arg(predicate), builder.arg(operands)
    if not isinstance(condition, Value):
        return inline(then if condition else otherwise, operands)
    if condition.is_scalar:
        condition = builder.emit(_SCALAR, (condition, "bool"), Value("bool"))
    condition = builder.emit("aten.view.default", (condition, ()), condition.like(shape=()))
    fails = builder.emit("aten.logical_not.default", (condition,), Value("bool"))
    holds = builder.emit("aten.logical_not.default", (fails,), Value("bool"))
    results = []
    for branch, is_taken in ((then, holds), (otherwise, fails)):
        count = len(builder.graph)
        results.append(inline(branch, operands))
        for node in builder.graph.newest(len(builder.graph) - count):
            _make_harmless(builder, node, is_taken)
    for one, other in zip(*results, strict=True):
        if not all(isinstance(x, Value) and not x.is_scalar for x in (one, other)) or one.shape != other.shape:
            raise VkcoreError("The branches of torch.cond must give tensors of the same shapes. Compile each branch.")
    return tuple(builder.emit(_WHERE, (holds, one, other), one.like()) for one, other in zip(*results, strict=True))


def _make_harmless(builder: Builder, node: Node, is_taken: Value) -> None:
    """A branch that is not taken must not fail, so it is given indices of 0 and divisors of 1."""
    if not node.outputs and node.op != "aten._assert_tensor_metadata.default":
        raise VkcoreError(f"A branch of torch.cond holds a check ({node.op}). Move it out of the branch.")
    if (op := aten.lookup(node.op)) is None:
        return

    def harmless(value: Value, number: int) -> Value:
        if value.is_scalar or value.dtype not in INTEGERS:
            return value
        stand_in = builder.emit(_SCALAR, (number, value.dtype), Value(value.dtype))
        return builder.emit(_WHERE, (is_taken, value, stand_in), value.like())

    args = list(node.args)
    for position, parameter in enumerate(aten.parameters(op)):
        if parameter.name in ("index", "indices"):
            args[position] = map_values(args[position], lambda value: harmless(value, 0))
        elif position == 1 and node.op.startswith(_DIVISIONS):
            args[position] = map_values(args[position], lambda value: harmless(value, 1))
    builder.graph.edit(node, args=tuple(args))


def _map(builder: Builder, inline: Inline, body: Any, mapped: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, ...]:
    """The body is imported once for each row."""
    mapped, shared = builder.arg(mapped), builder.arg(shared)
    count = mapped[0].shape[0]
    if isinstance(count, Dim):
        raise VkcoreError("map runs over a dynamic size. Make that size static, or use batched ops.")
    steps = []
    for index in range(count):
        rows = [builder.emit("aten.select.int", (x, 0, index), x.like(shape=x.shape[1:])) for x in mapped]
        results = inline(body, (*rows, *shared))
        steps.append([builder.emit("aten.unsqueeze.default", (y, 0), y.like(shape=(1, *y.shape))) for y in results])
    return tuple(
        builder.emit("aten.cat.default", (parts, 0), parts[0].like(shape=(count, *parts[0].shape[1:])))
        for parts in zip(*steps, strict=True)
    )
