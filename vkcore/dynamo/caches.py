"""Keeps a copy of a large cache on the device between calls, so that only its new rows cross the bus.

The caller's tensor stays the true one. The graph also returns what it wrote into the cache, and the same write is made
on the host. The copy is used only while nothing else has touched the tensor. To know that, the tensor's memory is
marked copy-on-write, with no second owner: PyTorch takes the mark off, at no cost, before it lets anything write there,
even through `.data`, `.numpy()` or under `inference_mode`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.weak import WeakIdKeyDictionary

from vkcore.dynamo.views import example_of
from vkcore.runtime.memory.device_tensor import DeviceTensor
from vkcore.runtime.model import Model

LEAST_BYTES = 64 << 10  # a smaller tensor is quicker to send than to keep track of
# By the storage of each tensor known to be a cache: its layout and its copy, or None while it has no valid copy.
_copies = WeakIdKeyDictionary()


@dataclass
class Caches:
    """The inputs of a graph that can stay on the device, by position."""

    # For each write to an input: its axis, and where among the results its index is. Its rows follow the index.
    written: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    read: list[int] = field(default_factory=list)  # these stay if they are marked, or another graph has written them
    marked: Collection[int] = ()

    def among(self, args: Any) -> list[int]:
        large = [index for index in (*self.written, *self.read) if args[index].nbytes >= LEAST_BYTES]
        return [
            index
            for index in large
            if index in self.written or index in self.marked or args[index].untyped_storage() in _copies
        ]


def is_row_write(node: Any) -> bool:
    """Whether this is `tensor.index_copy_(dim, index, rows)`."""
    is_call = isinstance(node, Node) and node.op == "call_method" and node.target == "index_copy_"
    return is_call and len(node.args) == 4 and isinstance(node.args[1], int)


def expose_writes(module: GraphModule, inputs: Iterable[int], marked: Collection[int]) -> tuple[GraphModule, Caches]:
    """A graph that also returns the index and the rows of each write to those of `inputs` that are caches."""
    placeholders, caches = module.graph.find_nodes(op="placeholder"), Caches(marked=marked)
    graph, places = Graph(), {}  # type: ignore[var-annotated]
    outputs: list[Any] = list(graph.graph_copy(module.graph, places))  # type: ignore[arg-type]
    all_writes = list(filter(is_row_write, module.graph.nodes))
    for index in sorted(inputs):
        node, example = placeholders[index], example_of(placeholders[index])
        writes = [write for write in all_writes if write.args[0] is node]
        is_small = isinstance(count := example.numel(), int) and count * example.element_size() < LEAST_BYTES
        # The example has counted its writes, so one of any other kind shows here.
        if is_small or example.is_inference() or example._version != len(writes):
            continue
        if not writes:
            caches.read.append(index)
        for write in map(places.__getitem__, writes):
            caches.written.setdefault(index, []).append((write.args[1], len(outputs)))
            with graph.inserting_before(write):  # the graph may go on to change the index or the rows
                outputs += [graph.call_method("clone", (item,)) for item in write.args[2:]]
    if not caches.written:
        return module, caches
    graph.output(tuple(outputs))
    return GraphModule(module, graph), caches


def as_cache(result: torch.Tensor) -> torch.Tensor:
    """A cache that a graph has made, in memory that PyTorch owns, since no other can be watched."""
    if result.nbytes >= LEAST_BYTES:
        _copies[(result := result.clone()).untyped_storage()] = None
    return result


def call_with_caches(model: Model, passed: dict[int, Any], caches: Caches) -> Sequence[Any]:
    kept = {index: passed[index] for index in caches.among(passed) if _can_be_watched(passed[index])}
    copies = {index: _take_copy(model, tensor) for index, tensor in kept.items()}
    results = model(*(passed | copies).values())
    for index, tensor in kept.items():
        for axis, place in caches.written.get(index, ()):
            tensor.detach().index_copy_(axis, results[place], results[place + 1])
        torch._lazy_clone(tensor.detach())
        _copies[tensor.untyped_storage()] = _layout_of(tensor), copies[index]
    return results


def _can_be_watched(tensor: torch.Tensor) -> bool:
    """Memory that NumPy or another process can write to unseen is not resizable, or is shared."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return False
    storage = tensor.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return False
    return storage.nbytes() == tensor.nbytes and tensor.is_contiguous() and not tensor.is_pinned()


def _take_copy(model: Model, tensor: torch.Tensor) -> DeviceTensor:
    """The copy is not valid again until the call has ended well."""
    storage = tensor.untyped_storage()
    known, _copies[storage] = _copies.get(storage), None
    if known and torch._C._is_cow_tensor(tensor) and known[0] == _layout_of(tensor) and _is_usable(known[1], model):
        return known[1]
    return model.to_device(tensor.detach().clone())  # NumPy must not see the tensor itself


def _layout_of(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _is_usable(copy: DeviceTensor, model: Model) -> bool:
    return copy._memory.device is model._session.device
