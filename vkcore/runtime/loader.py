"""Puts a program on a device: chooses its kernels, uploads its weights, and gives each method its stages."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from vkcore.kernel.features import Features
from vkcore.program.arrays import is_filled, place_of
from vkcore.program.graph import Node, Value
from vkcore.program.program import Program
from vkcore.registry import selection
from vkcore.runtime.cpu.host import HostStep
from vkcore.runtime.matrix_layout import features_of
from vkcore.runtime.memory.state import State, choose_sizes
from vkcore.runtime.method import Method, Stage
from vkcore.runtime.planning.likeness import computed_from_constants
from vkcore.runtime.planning.lowering import Environment, Lowering
from vkcore.runtime.planning.partition import Kernel, Partition, buffers_on_gpu, choose_kernel, split
from vkcore.runtime.progress import Progress
from vkcore.runtime.session import Session

if TYPE_CHECKING:
    from vkcore.runtime.vulkan.device import Device

_SMALL_BYTES = 1 << 16


@dataclass
class Options:
    device: int | str | None = None
    check: bool = False
    isolate: bool = False
    progress: Progress | None = None
    sizes: Mapping[str, int] = field(default_factory=dict)
    shares_weights: bool = False  # True to use the weights that other such models have on the device already
    owns_program: bool = (
        False  # True if nobody else reads the program, so that its weights can be dropped once uploaded
    )


def open_session(program: Program, options: Options) -> tuple[Session, dict[str, Method]]:
    methods, registry = program.compiled_methods, selection.for_load(program)
    sizes, on_gpu = choose_sizes(methods, options.sizes), buffers_on_gpu([method.graph for method in methods])
    session = Session(State(methods, sizes, on_gpu), sizes, options.device)
    nodes = [node for method in methods for node in method.graph.nodes]
    steps = {node: HostStep(node, registry, options.isolate) for node in nodes if node.place != "gpu"}
    kernels: dict[Node, Kernel] = {}
    try:
        if len(steps) < len(nodes):
            device = session.device
            features = features_of(device)
            kernels = {node: choose_kernel(node, registry, features) for node in nodes if node.place == "gpu"}
            environment = _upload(session, device, features, program, list(kernels.values()), options)
        loaded, needed = {}, set()
        for method in methods:
            graph, from_constants = method.graph, computed_from_constants(method.graph)
            stages: list[Stage] = []
            needed |= {*graph.outputs, *graph.updates.values()}
            for stage in split(graph, kernels, on_gpu):
                if isinstance(stage, Partition):
                    stages.append(Lowering(stage, environment, from_constants))
                    needed.update(stage.inputs)
                else:
                    stages.append([steps[node] for node in stage])
                    needed.update(value for node in stage for value in node.inputs)
            loaded[method.name] = Method(session, method, stages)
        if options.owns_program:
            _keep_only(program, needed)
    except BaseException:
        session.close()
        raise
    return session, loaded


def _upload(
    session: Session, device: Device, features: Features, program: Program, kernels: list[Kernel], options: Options
) -> Environment:
    # These are imported here, because a program with no GPU partition must not need the Vulkan loader.
    from vkcore.runtime.checking import Checker
    from vkcore.runtime.executor import Executor
    from vkcore.runtime.memory.blocks import GUARD_BYTES
    from vkcore.runtime.workspace import Workspace

    workspace = Workspace(device, session.state, GUARD_BYTES if options.check else 0)
    session.adopt(executor := Executor(workspace))
    executor.runner = Checker() if options.check else None
    workspace.weights.load(kernels, options.progress, options.shares_weights)
    workspace.allocate()
    half, weights = program.precision == "fp16", workspace.weights.tensors
    return Environment(features, half, weights, session.state.tensors, workspace.status, workspace.counters)


def _keep_only(program: Program, needed: set[Value]) -> None:
    """Drop the data that is on the device now, and copy the rest.

    The data may be a mapped file, and reading one that has since been overwritten would kill the process.
    """
    copies: dict[object, np.ndarray] = {}
    originals = []  # held, so that no new array takes the place of one that `copies` knows
    for value in (value for method in program.compiled_methods for value in method.graph.values()):
        if (data := value.data) is None:
            continue
        originals.append(data)
        if is_filled(data):
            value.data = np.broadcast_to(np.array(data.flat[0]), data.shape)
        elif value in needed or value.mutable or data.nbytes <= _SMALL_BYTES:
            if place_of(data) not in copies:
                copies[place_of(data)] = data.copy()
            value.data = copies[place_of(data)]
        else:
            value.data = None
