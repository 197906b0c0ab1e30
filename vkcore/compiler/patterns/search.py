"""Finds the plugins' patterns in a graph and replaces them."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from vkcore.compiler.capture.decompositions import Table, table_for
from vkcore.compiler.importer.sizes import PROBES, Sizes
from vkcore.compiler.patterns.matcher import Matcher
from vkcore.compiler.patterns.tracing import TensorType, trace_pattern
from vkcore.errors import VkcoreError, first_line
from vkcore.program.dtypes import FLOATS
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.op_names import ATEN_RESHAPES, CAST, Trait
from vkcore.records import Match, Pattern
from vkcore.registry.registry import Registry

_MAX_BINDINGS = 64  # At most this many ways of binding a pattern's parameters are tried at one node.
_TRACES_KEPT = 1024
_traces: dict[Any, tuple[Table, list[Any], Value]] = {}


def apply_patterns(graph: Graph, registry: Registry, sizes: Sizes) -> tuple[Counter[str], dict[str, str]]:
    """Returns how many replacements each plugin made, and why each pattern that nearly matched did not."""
    table = table_for(registry)
    searches = []
    for plugin, pattern in registry.patterns:
        try:
            searches.append(_Search(plugin, pattern, table, registry.ops_with(Trait.RESHAPE)))
        except Exception as error:
            raise VkcoreError(
                f"Pattern {pattern.name} of {plugin} cannot be traced: {first_line(error)}. Fix or disable {plugin}."
            ) from error
    counts: Counter[str] = Counter()
    for search in sorted(searches, key=lambda s: (-s.pattern.priority, -s.size, s.plugin, s.pattern.name)):
        for node in graph.find(*search.roots):
            if node in graph and search.replace_at(graph, node, registry, sizes):
                counts[search.plugin] += 1
    return counts, {f"{s.plugin}:{s.pattern.name}": s.miss[1] for s in searches if s.miss[1]}


def _traced(pattern: Pattern, args: tuple[Any, ...], table: Table) -> tuple[list[Any], Value]:
    key = pattern.function, repr(args), id(table)
    if key not in _traces:
        if len(_traces) >= _TRACES_KEPT:
            _traces.clear()
        _traces[key] = table, *trace_pattern(pattern.function, args, table)
    return _traces[key][1:]


def _example(item: Any) -> Any:
    if not isinstance(item, tuple | list):
        return item
    return TensorType(tuple(item[0]), item[1]) if item and isinstance(item[-1], str) else TensorType(tuple(item))


def _ancestors(value: Value) -> Iterator[Node]:
    pending, seen = [value], set()
    while pending:
        node = pending.pop().producer
        if node and node not in seen:
            seen.add(node)
            pending += node.inputs
            yield node


class _Search:
    """The search for one pattern.

    It first matches structure alone, with the trace of the pattern's example. It then traces the pattern again at
    the sizes that it found, and compares shapes and literals too.
    """

    def __init__(self, plugin: str, pattern: Pattern, table: Table, reshapes: frozenset[str]) -> None:
        self.plugin, self.pattern, self.table, self.reshapes = plugin, pattern, table, reshapes
        self.names = list(inspect.signature(pattern.function).parameters)[: len(pattern.example)]
        self.inputs, self.result = _traced(pattern, tuple(map(_example, pattern.example)), table)
        if self.result.producer is None:
            raise TypeError("it computes nothing")
        self.roots = reshapes if self.result.producer.op in reshapes else {self.result.producer.op}
        self.size = sum(node.op not in reshapes for node in _ancestors(self.result))
        self.miss = (0, "")

    def replace_at(self, graph: Graph, node: Node, registry: Registry, sizes: Sizes) -> bool:
        assert self.result.producer
        found = node.outputs[self.result.producer.outputs.index(self.result)]
        loose = Matcher(
            found.dtype, self.reshapes, wildcards=tuple(item for item in self.inputs if not isinstance(item, Value))
        )
        for bound in islice(loose.values(self.result, found, {}), _MAX_BINDINGS):
            if not all(item in bound for item in self.inputs):
                self._missed(
                    node, self.size, "a parameter of the pattern is unused, or a number in it was computed with"
                )
                continue
            arguments = {name: bound[item] for name, item in zip(self.names, self.inputs, strict=True)}
            match = Match(graph, arguments, found, registry)
            try:
                reason = self._difference(match, sizes) or (self.pattern.check and self.pattern.check(match))
                reason = reason or self._replace(match, registry)
            except VkcoreError:
                raise
            except Exception as error:
                raise VkcoreError(
                    f"Pattern {self.pattern.name} of {self.plugin} failed: {first_line(error)}"
                ) from error
            if not reason:
                return True
            self._missed(node, self.size, reason)
        self._missed(node, min(loose.miss[0], self.size - 1), loose.miss[1])
        return False

    def _missed(self, node: Node, depth: int, why: str) -> None:
        if depth > self.miss[0] and 2 * depth >= self.size - 1:
            where = node.output.name + (f" in {node.scope}" if node.scope else "")
            self.miss = depth, f"at {where}, {depth} of {self.size} ops matched: {why}"

    def _difference(self, match: Match, sizes: Sizes) -> str | None:
        """How the graph differs from the pattern traced at its sizes, or None. Dynamic sizes get several values."""
        arguments = list(match.arguments.values())
        for probe in range(PROBES):
            size_of = partial(sizes.probe, which=probe)
            args = tuple(
                TensorType(tuple(map(size_of, item.shape)), "float32" if item.dtype in FLOATS else item.dtype)
                if isinstance(item, Value)
                else item
                for item in arguments
            )
            try:
                inputs, result = _traced(self.pattern, args, self.table)
            except Exception as error:
                return f"the pattern does not run at these shapes: {first_line(error)}"
            bound = {ours: theirs for ours, theirs in zip(inputs, arguments, strict=True) if isinstance(ours, Value)}
            strict = Matcher(match.output.dtype, self.reshapes, size_of=size_of)
            if next(strict.values(result, match.output, bound), None) is None:
                return strict.miss[1]
        return None

    def _replace(self, match: Match, registry: Registry) -> str | None:
        """Replace the match. If the replacement could not run, undo it and return the reason."""
        graph, replace, old = match.graph, self.pattern.replace, match.output
        assert old.producer
        count = len(graph)
        new = match.emit(replace, match.arguments.values()) if isinstance(replace, str) else replace(match)
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise TypeError(f"its replacement is {new}, not {old}")
        added = graph.newest(len(graph) - count)
        # PyTorch's reshapes and casts can fall back to the CPU at little cost. Every other new node needs a kernel.
        reasons = [registry.choose_for_compile(node).reason for node in added if node.op not in ATEN_RESHAPES | {CAST}]
        if reason := next(filter(None, reasons), None):
            for node in reversed(added):
                graph.remove(node)
            return reason
        graph.replace(old, new)
        if not any(value.users or graph.leaves(value) for value in old.producer.outputs):
            graph.remove(old.producer)
        return None
