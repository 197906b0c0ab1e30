"""Splits a program into stages, and works out what crosses their borders."""

from __future__ import annotations

from dataclasses import dataclass, field

from vkcore.errors import VkcoreError
from vkcore.kernel.features import Features
from vkcore.kernel.resize import blamed_on, check_at_example
from vkcore.program.graph import Graph, Node, Value, values_in
from vkcore.program.report import describe, stages
from vkcore.registry.records import OpImpl, ResizeFn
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
    scalars: list[Value] = field(default_factory=list)  # baked into the recording
    outputs: list[Value] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)  # buffers on the GPU that it writes


def choose_kernel(node: Node, registry: Registry, features: Features) -> Kernel:
    impl, plugin, reason = registry.choose(node, features)
    if not isinstance(impl, OpImpl):
        raise VkcoreError(f"{describe(node)} cannot run on this device: {reason}. Compile the model again.")
    resizer = registry.resizer(plugin, node.op)[1]
    with blamed_on(node, plugin):
        check_at_example(node, resizer)
    return Kernel(node, impl, plugin, resizer)


def split(graph: Graph, kernels: dict[Node, Kernel]) -> list[Partition | list[Node]]:
    """The stages in order: partitions, and runs of nodes for the host."""
    runs = stages(graph)
    stage_of = {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
    homes = _buffer_homes(graph, stage_of, [number for number, (on_gpu, _) in enumerate(runs) if on_gpu])
    # A node that reads only packed constants costs nothing, so each partition that needs it has it.
    free = {node for node, kernel in kernels.items() if kernel.impl.packs and kernel.impl.is_view}
    for_host = {*graph.outputs, *(value for target, value in graph.updates.items() if target not in homes)}
    for_host.update(value for on_gpu, nodes in runs if not on_gpu for node in nodes for value in node.inputs)

    result: list[Partition | list[Node]] = []
    for number, (on_gpu, nodes) in enumerate(runs):
        if not on_gpu:
            result.append(nodes)
            continue
        borrowed = [value.producer for node in nodes for value in node.inputs if value.producer in free]
        own = dict.fromkeys(node for node in (*borrowed, *nodes) if node)
        partition = Partition([kernels[node] for node in own])
        partition.updates = {target: graph.updates[target] for target, home in homes.items() if home == number}
        needed = [value for kernel in partition.kernels for value in kernel.unpacked_inputs() if not value.is_scalar]
        for kernel in partition.kernels:
            for position, arg in enumerate(kernel.node.args):
                scalars = [value for value in values_in(arg) if value.is_scalar]
                (needed if kernel.is_live(position) else partition.scalars).extend(scalars)
            partition.scalars += [v for v in values_in((kernel.node.norm, kernel.node.epilogue)) if v.is_scalar]
        needed += partition.updates.values()
        partition.inputs = [
            value for value in dict.fromkeys(needed) if value.producer not in own and value not in homes
        ]
        partition.scalars = list(dict.fromkeys(partition.scalars))
        for_host.update(partition.inputs)
        result.append(partition)
    for stage, (_, nodes) in zip(result, runs, strict=True):
        if isinstance(stage, Partition):
            stage.outputs = [value for node in nodes for value in node.outputs if value in for_host]
    return result


def _buffer_homes(graph: Graph, stage_of: dict[Node, int], gpu_stages: list[int]) -> dict[Value, int]:
    """The buffers that live on the GPU, each with the stage that writes it. One that the host reads stays there."""
    homes = {}
    leaving = {*graph.outputs, *graph.updates.values()}
    for target, value in graph.updates.items():
        if target.mutable and target not in leaving and all(node.place == "gpu" for node in target.users):
            ready = max((stage_of[node] for node in (*target.users, value.producer) if node), default=0)
            if later := [number for number in gpu_stages if number >= ready]:
                homes[target] = later[0]
    return homes
