"""Finds ops whose results have other shapes than the traced ones when a dynamic size is 0 or 1.

For example, `x[:2]` is traced with two rows. If x has one row, then whatever read that length is wrong.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.fx.node import map_aggregate, map_arg

from vkcore.compiler.capture.assumptions import Point, value_at
from vkcore.compiler.capture.explanations import quietly
from vkcore.compiler.capture.exported import SYMBOLIC, calls_in
from vkcore.compiler.capture.symbolic import symbols_of


class Surprise(NamedTuple):
    where: str
    raises: bool  # the op refuses these sizes, as opposed to giving another shape


class _Call(NamedTuple):
    op: Any
    arguments: Any
    result: Any
    symbols: frozenset[Any]


class ShapeChecker:
    """Holds one of each distinct call that has a dynamic size, in a program that is not yet decomposed."""

    def __init__(self, program: ExportedProgram, examples: Mapping[Any, int]) -> None:
        self._examples = dict(examples)
        distinct: dict[Any, Any] = {}
        numbers: dict[Any, int] = {}

        @cache
        def kind_of(node: Any) -> str:
            shapes = _shapes(node.meta.get("val"), lambda number: number.node.expr)
            return f"kind {numbers.setdefault(shapes, len(numbers))}"

        for node in calls_in(program):
            op = node.target
            is_op = isinstance(op, torch._ops.OpOverload) and op._schema.returns
            if is_op and torch.Tag.pointwise not in op.tags and "val" in node.meta:
                distinct.setdefault((op, repr(map_arg((node.args, node.kwargs), kind_of))), node)
        self._calls = []
        for node in distinct.values():
            args, kwargs = map_arg((node.args, node.kwargs), lambda item: item.meta.get("val"))
            symbols = symbols_of([args, list(kwargs.values()), node.meta["val"]])
            if symbols and symbols <= examples.keys():
                self._calls.append(_Call(node.target, (args, kwargs), node.meta["val"], symbols))

    @property
    def groups(self) -> list[frozenset[Any]]:
        """The sets of symbols that meet in one call."""
        return [call.symbols for call in self._calls]

    def surprise_at(self, point: Point) -> Surprise | None:
        """The first call that involves all of the point's symbols, and does not act there as it was traced."""
        with quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad():
            for call in self._calls:
                verdict = _agrees(call, self._examples | point) if point.keys() <= call.symbols else True
                # An op that fails at the example's sizes too just cannot run without data.
                if not verdict and _agrees(call, self._examples):
                    return Surprise(call.op.overloadpacket.__name__, verdict is None)
        return None


def _agrees(call: _Call, sizes: Mapping[Any, int]) -> bool | None:
    """Whether the op gives the traced shapes at these sizes, or None if it raises."""

    def evaluate(number: Any) -> Any:
        return value_at(number.node.expr, sizes)

    def concrete(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return torch.empty([concrete(size) for size in item.shape], dtype=item.dtype, device="meta")
        if isinstance(item, torch.device):
            return torch.device("meta")
        return evaluate(item) if isinstance(item, SYMBOLIC) else item

    try:
        args, kwargs = map_aggregate(call.arguments, concrete)
        expected = _shapes(call.result, evaluate)
    except (ArithmeticError, AssertionError, RuntimeError, TypeError):
        return False  # the traced expressions make no sense at these sizes
    try:
        return _shapes(call.op(*args, **kwargs), evaluate) == expected
    except Exception:
        return None


def _shapes(item: Any, evaluate: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.dtype, _shapes(tuple(item.shape), evaluate)
    if isinstance(item, list | tuple):
        return tuple(_shapes(part, evaluate) for part in item)
    return evaluate(item) if isinstance(item, SYMBOLIC) else item
