"""Constants become GPU tensors once, at load. Without this plugin they are sent again on every call."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from vkcore.plugin import Graph, OpImpl, OpSchema, Pass, PassContext, ResizeFn, Value, hookimpl, map_values

VKCORE_API = 1
PREPACK = "vk.prepack"


def insert_prepack(graph: Graph, context: PassContext) -> int:
    """Makes each kernel read its constants through a prepack node.

    Ops on the CPU keep reading the constant itself, and so do arguments that their op packs in its own way.
    """
    packed: dict[Value, Value] = {}

    def on_gpu(value: Value) -> Value:
        if value.is_constant and value not in packed:
            packed[value] = graph.add(PREPACK, {"constant": value}, value.like())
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
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(PREPACK, ["constant"])
    yield OpImpl(PREPACK, lambda call, tensor: tensor, packs={"constant": np.asarray}, is_view=True)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(PREPACK, lambda constant: constant.shape)
