"""A plugin as it was written and built against release 0.1.0. Never edit it, and never rebuild its SPIR-V."""

import numpy as np

from vkcore.plugin import FLOATS, OpImpl, Pass, Pattern, ResizeFn, Shader, hookimpl, tile, walk

VKCORE_API = 1
SNAKE, LINEAR, CAST, RELU = "released.snake", "aten.linear.default", "aten._to_copy.default", "aten.relu.default"
SHADERS = {name: Shader(__file__, name) for name in ("snake", "project", "convert")}


def build_snake(call, x, alpha):
    y = call.output()
    x, alpha = x.broadcast_to(y.shape), alpha.broadcast_to(y.shape)
    reads, params = {"x": x, "alpha": alpha}, {"count": y.numel}
    call.dispatch(
        SHADERS["snake"], threads=y.numel, reads=reads, writes={"y": y}, params=params, parts=[walk([x, alpha])]
    )


def build_linear(call, x, weight, bias):
    tiling = tile(call, x.shape[0], *weight.shape)
    call.dispatch(
        SHADERS["project"],
        groups=tiling.groups,
        workgroup=tiling.workgroup,
        reads={"x": call.normalized(x, call.norm, "float32"), "weight": call.dense(weight)},
        parts=[call.store_with_epilogue(), tiling.part],
    )


def build_cast(call, x, *_):
    reads, writes, fault = {"x": call.dense(x)}, {"y": call.output()}, "element {} is above 100"
    call.dispatch(
        SHADERS["convert"], threads=x.numel, reads=reads, writes=writes, params={"count": x.numel}, fault=fault
    )


def refuse_bias(node):
    return None if node.args[2] is None else "it has a bias"


def drop_repeats(graph, context):
    repeats = [node for node in graph.find(RELU) if node.args[0].made_by(RELU)] if context.options["once"] else []
    for node in repeats:
        graph.replace(node.output, node.args[0])
    return len(repeats)


@hookimpl
def vk_pattern():
    yield Pattern("snake", lambda x, alpha: x + (alpha * x).sin() ** 2 / alpha, [(2, 8), (8,)], SNAKE)


@hookimpl
def vk_pass():
    yield Pass("relu-once", drop_repeats, phase="simplify", options={"once": True})


@hookimpl
def vk_op_impl():
    yield OpImpl(SNAKE, build_snake, dtypes=FLOATS)
    yield OpImpl(CAST, build_cast, priority=5)
    yield OpImpl(
        LINEAR, build_linear, accepts=refuse_bias, priority=5, takes_epilogue=True, feature_args=(1,), half_args=(0, 1)
    )


@hookimpl
def vk_resize_fn():
    yield ResizeFn(SNAKE, lambda x, alpha: np.broadcast_shapes(x.shape, alpha.shape))
    yield ResizeFn(CAST, lambda x, *_: x.shape)
    yield ResizeFn(LINEAR, lambda x, weight, bias: (x.shape[0], weight.shape[0]))
