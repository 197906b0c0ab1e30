"""Decides where each node runs, and orders the nodes into as few GPU partitions as possible."""

import heapq

from vkcore.errors import VkcoreError
from vkcore.program import aten, scalars
from vkcore.program.graph import Graph, Node
from vkcore.program.report import describe
from vkcore.records import OpImpl
from vkcore.registry.registry import Registry


def partition(graph: Graph, registry: Registry) -> None:
    nodes = graph.nodes
    for node in nodes:
        _place(node, registry)
    graph.reorder(_gather_gpu_work(nodes))


def _place(node: Node, registry: Registry) -> None:
    impl, node.plugin, node.reason = registry.choose_for_compile(node)
    node.place = "cpu" if impl is None else "gpu" if isinstance(impl, OpImpl) else "host"
    if impl is None and node.op.startswith("sym."):
        if objection := scalars.objection(node):
            raise VkcoreError(f"{describe(node)} cannot run: {objection}. Compute it with tensors, or fix that size.")
    elif impl is None:
        op = aten.lookup(node.op)
        objection = "PyTorch has no such op" if op is None or node.norm or node.epilogue else aten.impurity(op)
        if objection:
            raise VkcoreError(f"{describe(node)} cannot run on the GPU ({node.reason}), nor in PyTorch ({objection}).")
        node.reason = aten.with_import_advice(node.reason, op)


def _gather_gpu_work(nodes: list[Node]) -> list[Node]:
    """Order the nodes in turns: all that are ready to run off the GPU, then all that are ready on it, and so on."""
    # A node that reads only constants is put just before its first reader, so that it never starts a partition.
    lazy = {node for node in nodes if node.place == "gpu" and node.inputs and all(v.is_constant for v in node.inputs)}
    lazy = {node for node in lazy if all(user.place == "gpu" for value in node.outputs for user in value.users)}
    waits = {
        node: {value.producer for value in node.inputs if value.producer} - lazy for node in nodes if node not in lazy
    }
    numbers = {node: number for number, node in enumerate(nodes)}
    ready: dict[bool, list[int]] = {False: [], True: []}
    for node, producers in waits.items():
        if not producers:
            ready[node.place == "gpu"].append(numbers[node])
    order: dict[Node, None] = {}
    on_gpu = False
    while ready[False] or ready[True]:
        on_gpu = on_gpu if ready[on_gpu] else not on_gpu
        node = nodes[heapq.heappop(ready[on_gpu])]
        order |= {value.producer: None for value in node.inputs if value.producer in lazy}
        order[node] = None
        for user in dict.fromkeys(user for value in node.outputs for user in value.users):
            waits[user].remove(node)
            if not waits[user]:
                heapq.heappush(ready[user.place == "gpu"], numbers[user])
    return list(order | dict.fromkeys(nodes))
