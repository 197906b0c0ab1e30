"""float64 arithmetic inside a model, such as the angles of rotary embeddings, on GPUs that have no such type."""

from collections.abc import Iterator

from vk_float64 import kernel
from vk_float64.lowering import Float64
from vkcore.plugin import OpImpl, OpSchema, Pass, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("float64-as-bits", Float64.rewrite, phase="lower")


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(kernel.FLOAT64, ("operation", "left", "right"))
    yield OpImpl(kernel.FLOAT64, kernel.build)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(kernel.FLOAT64, kernel.resize)
