"""Results of a Dynamo graph that share memory with its inputs or with each other.

A model's results are fresh tensors, but the code after a graph break may write through a view. So such views are
taken in PyTorch, after the call.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

Function = Callable[..., Any]
_RESHAPING_IN_PLACE = ("as_strided_", "resize_", "set_", "squeeze_", "swapaxes_", "t_", "transpose_", "unsqueeze_")


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def may_be_written(example: torch.Tensor) -> bool:
    """Dynamo's stand-in for an input has counted the graph's writes to it, unless it is of inference mode."""
    return example.is_inference() or example._version > 0


def _storages(items: Any) -> list[StorageWeakRef]:
    return [StorageWeakRef(x.untyped_storage()) for x in pytree.tree_leaves(items) if isinstance(x, torch.Tensor)]


def _held_by(nodes: Iterable[Any]) -> list[StorageWeakRef]:
    return _storages([example_of(node) for node in nodes])


def keeping_aliases(module: GraphModule, build: Callable[[GraphModule], Function]) -> Function:
    """`build(module)`, wrapped so that memory is shared as it is in eager."""
    inputs, outputs = module.graph.find_nodes(op="placeholder"), module.graph.output_node().args[0]
    counts = Counter([*set(_held_by(inputs)), *_held_by(outputs)])
    shared = {storage for storage in _held_by(outputs) if counts[storage] > 1}
    if shared and any(node.target in _RESHAPING_IN_PLACE for node in module.graph.nodes):
        return module
    run = _with_views(module, shared, build) if shared else build(module)
    tensors = {index: x for index, x in enumerate(map(example_of, inputs)) if isinstance(x, torch.Tensor)}
    written = [index for index, x in tensors.items() if may_be_written(x)]
    read = tensors.keys() - set(written)

    def run_unless_inputs_overlap(*args: Any) -> Any:
        """A functional graph cannot show a write to one input through another, so PyTorch runs such a call."""
        targets = {args[index].untyped_storage()._cdata for index in written}
        overlap = len(targets) < len(written) or not targets.isdisjoint(
            [args[index].untyped_storage()._cdata for index in read]
        )
        return (module if overlap else run)(*args)

    return run_unless_inputs_overlap if written else run


def _with_views(module: GraphModule, shared: set[StorageWeakRef], build: Callable[[GraphModule], Function]) -> Function:
    after = Graph()  # takes the views, from the arguments and the compiled results
    args, results = after.placeholder("args"), after.placeholder("results")
    inputs = module.graph.find_nodes(op="placeholder")
    computed: list[Node] = []
    copies: dict[Node, Node] = {}

    def copy(node: Node) -> Node:
        if node not in copies:
            storages = shared.intersection(_held_by([node]))
            source = next((arg for arg in node.all_input_nodes if storages.intersection(_held_by([arg]))), None)
            if node.op == "placeholder":
                copies[node] = after.call_method("__getitem__", (args, inputs.index(node)))
            elif source is None:
                copies[node] = after.call_method("__getitem__", (results, len(computed)))
                computed.append(node)
            elif example_of(source) is example_of(node):  # the compiled part has done this in-place op
                copies[node] = copy(source)
            else:
                copies[node] = after.node_copy(node, copy)
        return copies[node]

    after.output(torch.fx.map_arg(module.graph.output_node().args[0], copy))
    rest, places = Graph(), {}  # type: ignore[var-annotated]
    rest.graph_copy(module.graph, places)
    rest.output(tuple(places[node] for node in computed))
    run, take_views = build(GraphModule(module, rest)), GraphModule(module, after)
    return lambda *args: take_views(args, run(*args))
