"""Compares a traced pattern with the graph at one node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from vkcore.program import aten
from vkcore.program.dtypes import FLOATS
from vkcore.program.graph import Dim, Node, Value
from vkcore.program.op_names import CAST

_COMMUTATIVE = {f"aten.{name}.Tensor" for name in ("add", "mul", "eq", "ne", "bitwise_and", "bitwise_or")} | {
    f"aten.{name}.default" for name in ("maximum", "minimum", "logical_and", "logical_or")
}
# Maps a pattern's values and wildcard numbers to what they stand for in the graph.
Bound = dict[Any, Any]


def _same_elements(one: Any, other: Any) -> bool:
    return np.array_equal(np.ravel(one), np.ravel(other))


class Matcher:
    """Matches a pattern's values with a graph's.

    Any run of `reshapes` matches any other that has the same effect. A cast between floats is ignored if it is to
    float32 or to `dtype`, the dtype of the whole match, because that loses no precision which the result could show.
    Without `size_of`, it matches structure alone and binds the `wildcards`. With it, shapes and literals count too.
    """

    def __init__(
        self,
        dtype: str,
        reshapes: frozenset[str],
        wildcards: tuple[Any, ...] = (),
        size_of: Callable[[int | Dim], int] | None = None,
    ):
        self.dtype, self.reshapes, self.wildcards, self.size_of = dtype, reshapes, wildcards, size_of
        self.miss = (-1, "")  # How many ops the best attempt matched, and what stopped it.

    def values(self, wanted: Value, found: Value, bound: Bound) -> Iterator[Bound]:
        """Yield `bound`, extended, for every way in which the graph's `found` matches the pattern's `wanted`."""
        if not self._same_type(wanted, found):
            self._stop(bound, f"expected {wanted.dtype}{list(wanted.shape)}, found {found}")
            return
        source = wanted
        while source.producer and source.producer.op in self.reshapes:
            source = source.producer.source
        trail = self._trail(found, reshapes=source is not wanted or wanted.producer is not None)
        if source in bound:
            if bound[source] in trail:
                yield bound
            else:
                self._stop(bound, f"expected {bound[source]} again, found {found}")
        elif source.is_constant:
            if trail[-1].is_constant and (not self.size_of or _same_elements(source.data, trail[-1].data)):
                yield bound
            else:
                self._stop(bound, f"expected a certain constant, found {found}")
        elif source.producer is None:
            # Prefer the value before a cast. The kernel then reads the narrow tensor, and the cast never runs.
            for candidate in sorted(trail, key=lambda value: value.made_by(CAST) is not None):
                yield bound | {source: candidate}
        else:
            yield from self._nodes(source, trail[-1], bound)

    def _trail(self, value: Value, reshapes: bool) -> list[Value]:
        """`value`, then each earlier value from which it comes by a harmless cast, or by a reshape if asked."""
        trail = [value]
        while node := value.made_by(CAST, *(self.reshapes if reshapes else ())):
            is_harmless = {value.dtype, node.source.dtype} <= FLOATS and value.dtype in ("float32", self.dtype)
            if node.op == CAST and not is_harmless:
                break
            value = node.source
            trail.append(value)
        return trail

    def _same_type(self, wanted: Value, found: Value) -> bool:
        if found.is_scalar or (wanted.dtype in FLOATS) != (found.dtype in FLOATS):
            return False
        if not self.size_of:
            return True
        same_dtype = wanted.dtype == found.dtype or found.dtype in FLOATS
        return same_dtype and wanted.shape == tuple(map(self.size_of, found.shape))

    def _nodes(self, wanted: Value, found: Value, bound: Bound) -> Iterator[Bound]:
        assert wanted.producer
        ours, theirs = wanted.producer, found.made_by(wanted.producer.op)
        if not theirs or ours.outputs.index(wanted) != theirs.outputs.index(found):
            self._stop(
                bound, f"expected {ours.op}, found {found.producer.op if found.producer else 'an input'} ({found})"
            )
            return
        if not self._same_type(wanted, found):
            self._stop(bound, f"expected {ours.op} to give {list(wanted.shape)}, found {found}")
            return
        left, right = self._arguments(ours), self._arguments(theirs)
        orders = [right]
        if ours.op in _COMMUTATIVE and right[2:] in ((), (1,)):
            orders.append((right[1], right[0], *right[2:]))
        for order in orders:
            yield from self._arguments_match(left, order, bound | {wanted: found}, theirs)

    def _arguments(self, node: Node) -> tuple[Any, ...]:
        """The node's arguments, with no negative axes or indices, and without those that its shape implies."""
        op = aten.lookup(node.op)
        if not self.size_of or op is None:
            return node.args
        size_of = self.size_of

        def number(arg: Any) -> Any:
            if isinstance(arg, tuple):
                return tuple(map(number, arg))
            return size_of(arg.size) if isinstance(arg, Value) and arg.size else arg

        args = {item.name: number(arg) for item, arg in zip(aten.parameters(op), node.args, strict=True)}
        tensor = next((value for value in node.inputs if not value.is_scalar), node.output)
        rank = max(tensor.rank, 1)
        for name in args.keys() & {"dim", "dims"}:
            if type(args[name]) is int:
                args[name] %= rank
            elif isinstance(args[name], tuple):
                args[name] = tuple(axis % rank for axis in args[name])
        if node.op == "aten.expand.default":
            return (args["self"],)
        if node.op == "aten.slice.Tensor" and not isinstance(args["start"], Value):
            start = slice(args["start"], None).indices(size_of(tensor.shape[args["dim"]]))[0]
            return args["self"], args["dim"], start, args["step"]
        if node.op == "aten.select.int" and type(args["index"]) is int:
            args["index"] %= size_of(tensor.shape[args["dim"]])
        return tuple(args.values())

    def _arguments_match(self, wanted: Any, found: Any, bound: Bound, node: Node) -> Iterator[Bound]:
        if isinstance(wanted, tuple) and isinstance(found, tuple) and len(wanted) == len(found):
            if not wanted:
                yield bound
                return
            for partial in self._arguments_match(wanted[0], found[0], bound, node):
                yield from self._arguments_match(wanted[1:], found[1:], partial, node)
        elif isinstance(wanted, Value) and isinstance(found, Value):
            yield from self.values(wanted, found, bound)
        elif type(wanted) in (int, float) and wanted in self.wildcards and type(found) in (int, float):
            yield bound | {wanted: found}
        elif self._same_literal(wanted, found):
            yield bound
        else:
            self._stop(bound, f"expected {wanted!r} as an argument of {node.op}, found {found!r}")

    def _same_literal(self, wanted: Any, found: Any) -> bool:
        if any(isinstance(arg, Value) and not arg.is_scalar for arg in (wanted, found)):
            return False
        if not self.size_of:
            return not (isinstance(wanted, tuple) and any(isinstance(item, Value) for item in wanted))
        if isinstance(wanted, str) and isinstance(found, str) and {wanted, found} <= FLOATS:
            return found in ("float32", self.dtype)
        return wanted == found or all(isinstance(arg, float) and math.isnan(arg) for arg in (wanted, found))

    def _stop(self, bound: Bound, why: str) -> None:
        depth = sum(isinstance(value, Value) and value.producer is not None for value in bound)
        if depth > self.miss[0]:
            self.miss = depth, why
