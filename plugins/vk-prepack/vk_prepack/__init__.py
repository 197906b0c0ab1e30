"""Constants become GPU tensors once, at load. Without this plugin they are sent again on every call."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vkcore.plugin import Graph, OpImpl, Pass, PassContext, ResizeFn, Value, hookimpl, map_values

VKCORE_API = 1
PREPACK = "vk.prepack"


def insert_prepack(graph: Graph, context: PassContext) -> int:
    """Use by use: ops on the CPU, and arguments that an op packs itself, keep the raw constant."""
    packed: dict[Value, Value] = {}

    def on_gpu(value: Value) -> Value:
        if value.is_constant and value not in packed:
            packed[value] = graph.add(PREPACK, [value], value.like())
        return packed.get(value, value)

    for node in graph.nodes:
        if impl := context.impl(node):
            args: list[Any] = [arg if at in impl.packs else map_values(arg, on_gpu) for at, arg in enumerate(node.args)]
            graph.edit(node, args=args, norm=map_values(node.norm, on_gpu), epilogue=map_values(node.epilogue, on_gpu))
    return len(packed)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("prepack", insert_prepack, phase="finalize")


@hookimpl
def vk_op_impl() -> Iterator[OpImpl]:
    yield OpImpl(PREPACK, lambda call, tensor: tensor, packs={0: np.asarray}, is_view=True)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(PREPACK, lambda constant: constant.shape)
