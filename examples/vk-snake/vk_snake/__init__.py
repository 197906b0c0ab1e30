"""An example plugin. It fuses the Snake activation and a reduction, replaces a kernel, and adds a pass."""

from collections.abc import Iterator

from vk_snake import distance, fused, relu
from vkcore.plugin import FLOATS, OpImpl, OpSchema, Pass, Pattern, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    yield Pattern("snake", fused.snake, example=[(2, 8), (8,)], replace=fused.OP)
    yield Pattern("distance", distance.distance, example=[(2, 8), (8,)], replace=distance.OP)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("relu-once", relu.drop_repeats, phase="simplify", options={"keep_repeated_relu": False})


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(fused.OP, ["x", "alpha"])
    yield OpImpl(fused.OP, fused.build, dtypes=FLOATS)
    yield OpSchema(distance.OP, ["a", "b"])
    yield OpImpl(distance.OP, distance.build, dtypes=FLOATS)
    yield OpImpl(relu.OP, relu.build, name="relu", dtypes=FLOATS, priority=10)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(fused.OP, fused.resize)
    yield ResizeFn(distance.OP, distance.resize)
    yield ResizeFn(relu.OP, lambda x: x.shape)
