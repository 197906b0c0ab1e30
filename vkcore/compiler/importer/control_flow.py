"""Turns `torch.cond` and `map` into straight-line graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vkcore.errors import VkcoreError
from vkcore.program import aten
from vkcore.program.dtypes import INTEGERS
from vkcore.program.graph import Dim, Node, Value, map_values

if TYPE_CHECKING:
    from vkcore.compiler.importer.importer import Importer

_WHERE, _SCALAR = "aten.where.self", "aten.scalar_tensor.default"
_DIVISIONS = ("aten.div.", "aten.remainder.", "aten.fmod.")


def flatten(importer: Importer, node: Any) -> tuple[Any, ...]:
    name = node.target.name()
    if name == "cond":
        return _cond(importer, *node.args)
    if name == "map_impl":
        return _map(importer, *node.args)
    raise VkcoreError(f"The model uses {name}, which is not supported. Write it as a Python loop, or with torch.cond.")


def _cond(importer: Importer, predicate: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> tuple[Any, ...]:
    """Both branches run, and the predicate picks between their results."""
    condition, operands = importer.arg(predicate), importer.arg(operands)
    if not isinstance(condition, Value):
        return importer.inline(then if condition else otherwise, operands)
    if condition.is_scalar:
        condition = importer.emit(_SCALAR, (condition, "bool"), Value("bool"))
    condition = importer.emit("aten.view.default", (condition, ()), condition.like(shape=()))
    fails = importer.emit("aten.logical_not.default", (condition,), Value("bool"))
    holds = importer.emit("aten.logical_not.default", (fails,), Value("bool"))
    results = []
    for branch, is_taken in ((then, holds), (otherwise, fails)):
        count = len(importer.graph)
        results.append(importer.inline(branch, operands))
        for node in importer.graph.newest(len(importer.graph) - count):
            _disarm(importer, node, is_taken)
    for one, other in zip(*results, strict=True):
        if not all(isinstance(x, Value) and not x.is_scalar for x in (one, other)) or one.shape != other.shape:
            raise VkcoreError("The branches of torch.cond must give tensors of the same shapes. Compile each branch.")
    return tuple(importer.emit(_WHERE, (holds, one, other), one.like()) for one, other in zip(*results, strict=True))


def _disarm(importer: Importer, node: Node, is_taken: Value) -> None:
    """A branch that is not taken must not fail: give it indices of 0 and divisors of 1."""
    if not node.outputs and node.op != "aten._assert_tensor_metadata.default":
        raise VkcoreError(f"A branch of torch.cond holds a check ({node.op}). Move it out of the branch.")
    if (op := aten.lookup(node.op)) is None:
        return

    def harmless(value: Value, number: int) -> Value:
        if value.is_scalar or value.dtype not in INTEGERS:
            return value
        stand_in = importer.emit(_SCALAR, (number, value.dtype), Value(value.dtype))
        return importer.emit(_WHERE, (is_taken, value, stand_in), value.like())

    args = list(node.args)
    for position, parameter in enumerate(aten.parameters(op)):
        if parameter.name in ("index", "indices"):
            args[position] = map_values(args[position], lambda value: harmless(value, 0))
        elif position == 1 and node.op.startswith(_DIVISIONS):
            args[position] = map_values(args[position], lambda value: harmless(value, 1))
    importer.graph.edit(node, args=tuple(args))


def _map(importer: Importer, body: Any, mapped: Sequence[Any], shared: Sequence[Any]) -> tuple[Any, ...]:
    """Unrolled."""
    mapped, shared = importer.arg(mapped), importer.arg(shared)
    count = mapped[0].shape[0]
    if isinstance(count, Dim):
        raise VkcoreError("map runs over a dynamic size. Make that size static, or use batched ops.")
    steps = []
    for index in range(count):
        rows = [importer.emit("aten.select.int", (x, 0, index), x.like(shape=x.shape[1:])) for x in mapped]
        results = importer.inline(body, (*rows, *shared))
        steps.append([importer.emit("aten.unsqueeze.default", (y, 0), y.like(shape=(1, *y.shape))) for y in results])
    return tuple(
        importer.emit("aten.cat.default", (parts, 0), parts[0].like(shape=(count, *parts[0].shape[1:])))
        for parts in zip(*steps, strict=True)
    )
