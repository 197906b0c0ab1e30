"""Splits a program into stages, and works out what crosses their borders."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from vkcore.errors import VkcoreError
from vkcore.kernel.features import Features
from vkcore.kernel.resize import blamed_on, check_at_example
from vkcore.program.graph import Graph, Node, Value, values_in
from vkcore.program.report import describe, stages
from vkcore.records import OpImpl, ResizeFn
from vkcore.registry.registry import Registry


@dataclass(frozen=True)
class Kernel:
    node: Node
    impl: OpImpl
    plugin: str
    resizer: ResizeFn

    def unpacked_inputs(self) -> list[Value]:
        plain = [arg for position, arg in enumerate(self.node.args) if position not in self.impl.packs]
        return list(values_in((plain, self.node.norm, self.node.epilogue)))

    def is_live(self, position: int) -> bool:
        arg = self.node.args[position]
        return position in self.impl.live_ints and isinstance(arg, Value) and arg.is_scalar and arg.dtype == "int"


@dataclass(eq=False)
class Partition:
    kernels: list[Kernel]
    inputs: list[Value] = field(default_factory=list)  # tensors and live integers, sent on each call
    scalars: list[Value] = field(default_factory=list)  # their values are part of the recording
    outputs: list[Value] = field(default_factory=list)
    buffers: list[Value] = field(default_factory=list)  # the mutable buffers on the GPU that it reads or writes
    updates: dict[Value, Value] = field(default_factory=dict)  # the next value of each buffer that it writes


def choose_kernel(node: Node, registry: Registry, features: Features) -> Kernel:
    impl, plugin, reason = registry.choose(node, features)
    if not isinstance(impl, OpImpl):
        raise VkcoreError(f"{describe(node)} cannot run on this device: {reason}. Compile the model again.")
    resizer = registry.resizer(plugin, node.op)[1]
    with blamed_on(node, plugin):
        check_at_example(node, resizer)
    return Kernel(node, impl, plugin, resizer)


def split(graph: Graph, kernels: dict[Node, Kernel], gpu_buffers: Collection[str]) -> list[Partition | list[Node]]:
    """The stages in order: partitions, and runs of nodes for the host."""
    runs = stages(graph)
    resident = dict.fromkeys(value for value in graph.values() if value.mutable and value.name in gpu_buffers)
    homes = _buffer_homes(graph, runs, resident)
    if len(runs) in homes.values():  # no partition comes late enough to write or return some buffer
        runs.append((True, []))
    # A node that reads only packed constants costs nothing, so each partition that needs it has it.
    free = {node for node, kernel in kernels.items() if kernel.impl.packs and kernel.impl.is_view}
    for_host = {*graph.outputs, *(value for target, value in graph.updates.items() if target not in resident)}
    for_host.update(value for on_gpu, nodes in runs if not on_gpu for node in nodes for value in node.inputs)

    result: list[Partition | list[Node]] = []
    for number, (on_gpu, nodes) in enumerate(runs):
        if not on_gpu:
            result.append(nodes)
            continue
        borrowed = [value.producer for node in nodes for value in node.inputs if value.producer in free]
        own = dict.fromkeys(node for node in (*borrowed, *nodes) if node)
        partition = Partition([kernels[node] for node in own])
        at_home = [buffer for buffer, home in homes.items() if home == number]
        partition.updates = {target: graph.updates[target] for target in at_home if target in graph.updates}
        partition.outputs = [buffer for buffer in at_home if buffer in graph.outputs]
        needed = [value for kernel in partition.kernels for value in kernel.unpacked_inputs() if not value.is_scalar]
        for kernel in partition.kernels:
            for position, arg in enumerate(kernel.node.args):
                scalars = [value for value in values_in(arg) if value.is_scalar]
                (needed if kernel.is_live(position) else partition.scalars).extend(scalars)
            partition.scalars += [v for v in values_in((kernel.node.norm, kernel.node.epilogue)) if v.is_scalar]
        needed += partition.updates.values()
        partition.inputs = [
            value for value in dict.fromkeys(needed) if value.producer not in own and value not in resident
        ]
        partition.buffers = [value for value in dict.fromkeys([*needed, *at_home]) if value in resident]
        partition.scalars = list(dict.fromkeys(partition.scalars))
        for_host.update(partition.inputs)
        result.append(partition)
    for stage, (_, nodes) in zip(result, runs, strict=True):
        if isinstance(stage, Partition):
            stage.outputs += [value for node in nodes for value in node.outputs if value in for_host]
    return result


def buffers_on_gpu(graphs: list[Graph]) -> set[str]:
    """The names of the mutable buffers that live on the GPU: those that it works with, and that no host op reads."""
    wanted, barred = set(), set()
    for graph in graphs:
        sources = set(graph.updates.values())
        for value in graph.values():
            if value.mutable:
                writer = graph.updates[value].producer if value in graph.updates else None
                if any(node.place == "gpu" for node in (*value.users, writer) if node):
                    wanted.add(value.name)
                if value in sources or any(node.place != "gpu" for node in value.users):
                    barred.add(value.name)
    return wanted - barred


def _buffer_homes(graph: Graph, runs: list[tuple[bool, list[Node]]], buffers: Collection[Value]) -> dict[Value, int]:
    """For each of `buffers` that is written or returned, the stage that does so: the first after all its readers."""
    stage_of = {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
    partitions = [number for number, (on_gpu, _) in enumerate(runs) if on_gpu] + [len(runs)]
    homes = {}
    for buffer in buffers:
        if buffer in graph.updates or buffer in graph.outputs:
            writer = graph.updates[buffer].producer if buffer in graph.updates else None
            ready = max((stage_of[node] for node in (*buffer.users, writer) if node), default=0)
            homes[buffer] = next(number for number in partitions if number >= ready)
    return homes
