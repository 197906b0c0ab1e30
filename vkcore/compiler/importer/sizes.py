"""Turns PyTorch's symbolic sizes into Dims, and into nodes that compute them on the host."""

from __future__ import annotations

import functools
from typing import Any

import sympy
import torch

from vkcore.compiler.capture.symbolic import FUNCTIONS
from vkcore.program.graph import Dim, Graph, Node, Value

PROBES = 2


class Sizes:
    def __init__(self, graph: Graph, ranges: dict[Any, Any]) -> None:
        self._graph, self._ranges = graph, ranges
        self.known: dict[Any, Value] = {}  # for each expression, the scalar that holds it
        self.given_names: dict[Any, str] = {}  # by symbol, the name of the user's Dim
        self._exprs: dict[Dim, Any] = {}
        self._probed: dict[tuple[Dim, int], int] = {}
        self._order: dict[Any, int] = {}
        self._names: dict[Any, Any] = {}
        self._texts: dict[Any, str] = {}

    def dim(self, size: Any) -> int | Dim:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expr = size.node.expr
        return int(expr) if expr.is_number else self.named(expr, size.node.hint)

    def named(self, expr: Any, example: int | None) -> Dim:
        # Export's names for symbols vary from run to run. Ours are the user's, or follow the order of appearance.
        for symbol in sorted(expr.free_symbols - self._names.keys(), key=str):
            self._order[symbol] = len(self._order)
            self._names[symbol] = sympy.Symbol(self._name_of(symbol), **symbol.assumptions0)
        if expr not in self._texts:
            self._texts[expr] = str(expr.xreplace(self._names))
        dim = Dim(self._texts[expr], example)
        self._exprs[dim] = expr
        return dim

    def _name_of(self, symbol: Any) -> str:
        """No two symbols share a name, since Dims with the same text count as equal."""
        name = self.given_names.get(symbol, f"s{self._order[symbol]}")
        while name in map(str, self._names.values()):
            name += "_"
        return name

    def bounds(self, symbol: Any) -> tuple[int | None, int | None]:
        found = self._ranges.get(symbol)
        low, high = (found.lower, found.upper) if found else (None, None)
        return tuple(int(bound) if isinstance(bound, sympy.Integer) else None for bound in (low, high))  # type: ignore[return-value]

    def probe(self, size: int | Dim, which: int) -> int:
        """`size` at one of PROBES sets of sizes that are within bounds and unlike each other."""
        if not isinstance(size, Dim):
            return size
        if (size, which) not in self._probed:
            expr, values = self._exprs[size], {}
            for symbol in expr.free_symbols:
                low, high = self.bounds(symbol)
                values[symbol] = max(low or 0, 2, min(high or 1009, 1009) - which * (1 + self._order[symbol]))
            self._probed[size, which] = int(expr.subs(values))
        return self._probed[size, which]

    def compute(self, expr: Any, example: int | None = None) -> Value | int | bool | None:
        """A scalar that holds `expr`, built from known ones; None if that cannot be done."""
        if expr in self.known:
            return self.known[expr]
        if isinstance(expr, sympy.Integer | sympy.logic.boolalg.BooleanAtom):
            return int(expr) if isinstance(expr, sympy.Integer) else bool(expr)
        name = FUNCTIONS.get(type(expr).__name__)
        operands: list[Any] = [self.compute(arg) for arg in expr.args] if name else [None]
        if any(operand is None for operand in operands) or (name == "pow" and not expr.args[1].is_nonnegative):
            return None
        dtype = "int" if isinstance(expr, sympy.Expr) else "bool"

        def apply(left: Any, right: Any) -> Value:
            return self._graph.append(Node(f"sym.{name}", (left, right), (Value(dtype, is_scalar=True),))).output

        result = self.known[expr] = functools.reduce(apply, operands)
        result.size = self.named(expr, example) if dtype == "int" else None
        return result
