"""Runs a graph in PyTorch for several calls in step, so that a pass can see what its values hold.

All the calls advance to one wanted value before any goes further. Only what later nodes need is kept meanwhile, so
the memory used does not grow with the depth of the model.
"""

import mmap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from vkcore.compiler.samples import bind_samples
from vkcore.errors import VkcoreError, first_line
from vkcore.program import aten, scalars
from vkcore.program.arrays import from_torch, to_torch
from vkcore.program.contents import CompiledMethod
from vkcore.program.graph import Graph, Node, Value, map_values
from vkcore.program.report import describe
from vkcore.records import HostOp
from vkcore.registry.registry import Registry

_EMBEDDING = "aten.embedding.default"
_LARGE_BYTES = 256 << 10


@dataclass
class Evaluator:
    """Answers `PassContext.evaluate` for the methods of one compile."""

    registry: Registry
    methods: Sequence[CompiledMethod] = ()

    def __call__(
        self, graph: Graph, wanted: Collection[Value], samples: Any, label: str
    ) -> Iterator[tuple[Value, list[Any]]]:
        method = next(method for method in self.methods if method.graph is graph)
        calls = bind_samples(method, [method.name for method in self.methods], samples, label)
        return _Run(graph, calls, self.registry).observe(wanted) if calls else iter(())


class _Run:
    def __init__(self, graph: Graph, calls: list[dict[Value, Any]], registry: Registry) -> None:
        nodes = [node.copy() for node in graph.nodes]  # The pass may edit the graph's own nodes meanwhile.
        self._nodes, self._calls, self._registry, self._done = nodes, calls, registry, 0
        self._common: dict[Value, Any] = {}  # what is the same in every call, and so is computed once
        self._made_at = {value: at for at, node in enumerate(nodes) for value in node.outputs}
        self._last_use = self._made_at | {value: at for at, node in enumerate(nodes) for value in node.inputs}
        self._varying = set(calls[0])
        for node in nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)

    def observe(self, wanted: Collection[Value]) -> Iterator[tuple[Value, list[Any]]]:
        ends = {value: self._made_at.get(value, -1) + 1 for value in wanted}  # how many nodes must have run
        self._last_use |= {value: max(end, self._last_use.get(value, 0)) for value, end in ends.items()}
        for value in sorted(ends, key=ends.__getitem__):
            self._advance(ends[value])
            yield value, [self._read(call, value) for call in self._calls]

    def _advance(self, end: int) -> None:
        with torch.random.fork_rng(devices=[]):  # A model with random ops must still compile to the same bytes.
            torch.default_generator.manual_seed(self._done)
            for call in self._calls:
                for at in range(self._done, end):
                    self._run(at, call)
                call |= {value: _off_heap(call[value]) for value in call if self._made_at.get(value, -1) >= self._done}
        self._common = {value: item for value, item in self._common.items() if self._last_use[value] >= end}
        self._done = end

    def _run(self, at: int, call: dict[Value, Any]) -> None:
        node = self._nodes[at]
        inputs = node.inputs
        varies = not self._varying.isdisjoint(inputs)
        if not varies and call is not self._calls[0]:
            return
        read = partial(self._read, call)
        try:
            if node.op == _EMBEDDING and node["weight"].is_constant:  # Widening a whole table could take gigabytes.
                rows = torch.embedding(to_torch(node["weight"].data), to_torch(read(node["indices"])))
                results = [from_torch(rows.to(getattr(torch, node.output.dtype)))]
            else:
                results = self._function(node)(*map_values(node.args, read))
        except (RuntimeError, ArithmeticError, LookupError, ValueError, TypeError, AssertionError) as error:
            raise VkcoreError(
                f"{describe(node)} failed on a sample: {first_line(error)}. Give arguments that the model can take."
            ) from None
        results = results if isinstance(results, list) else [results]
        (call if varies else self._common).update(zip(node.outputs, results, strict=False))
        for value in (*inputs, *node.outputs):
            if self._last_use[value] == at:
                call.pop(value, None)

    def _read(self, call: dict[Value, Any], value: Value) -> Any:
        if value in call:
            return call[value]
        if value not in self._common:
            assert value.data is not None
            self._common[value] = from_torch(to_torch(np.asarray(value.data)).to(getattr(torch, value.dtype)))
        return self._common[value]

    def _function(self, node: Node) -> Callable[..., Any]:
        if node.op == scalars.GUARD:
            return _guard
        if node.op.startswith("sym.") and not scalars.objection(node):
            return scalars.function_for(node)
        if (op := aten.lookup(node.op)) and not (node.norm or node.epilogue):
            return lambda *args: aten.run(op, args)
        if isinstance(impl := self._registry.choose_for_compile(node).impl, HostOp):
            return impl.run
        raise VkcoreError(
            f"The model cannot be run on samples, since PyTorch has no {node.op}. Disable the plugin that adds that op."
        )


def _off_heap(item: Any) -> Any:
    """Moves a large array to pages of its own. Left among short-lived ones, it would fragment the heap by gigabytes."""
    if not isinstance(item, np.ndarray) or item.nbytes < _LARGE_BYTES or not item.flags.c_contiguous:
        return item
    copy: np.ndarray = np.ndarray(item.shape, item.dtype, mmap.mmap(-1, item.nbytes))
    copy[...] = item
    return copy


def _guard(holds: bool, condition: str) -> None:
    if not holds:
        raise ValueError(f"the model was traced for sizes where {condition}")
