"""Mixtures of experts: routing in one dispatch, and products that read only the chosen experts' weights."""

from collections.abc import Iterator

import numpy as np

from vk_experts import fusing, kernels, ops, route
from vk_experts.routers import fuse_routers
from vk_experts.spellings import find_products
from vk_experts.stacks import read_packed
from vkcore.plugin import OpImpl, OpSchema, Pass, ResizeFn, Trait, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("find-experts", find_products, before=["quantize"])
    yield Pass("absorb-into-experts", fusing.absorb_neighbours, after=["find-experts"], before=["quantize"])
    yield Pass("packed-experts", read_packed, after=["absorb-into-experts", "quantize"])
    # The quantizer knows a router by its top-k, which this replaces.
    yield Pass("routers", fuse_routers, after=["absorb-into-experts", "quantize"])
    yield Pass("expert-gates", fusing.fuse_gates, phase="fuse", after=["chains"], before=["epilogues"])


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(ops.LINEAR, ops.LINEAR_ARGUMENTS, traits=[Trait.PACKABLE_WEIGHT])
    yield OpSchema(ops.PACKED_LINEAR, ops.PACKED_ARGUMENTS)
    for op, half_args, packed in (
        (ops.LINEAR, ["input", "weight"], []),
        (ops.PACKED_LINEAR, ["input"], ["weight", "scales"]),
    ):
        yield OpImpl(
            op,
            kernels.build_linear,
            accepts=ops.accepts_linear,
            packs=dict.fromkeys(packed, np.asarray),
            half_args=half_args,
            takes_epilogue=True,
            projects=True,
            bound=ops.linear_bound,
            scales_rows=True,
        )
    yield OpSchema(ops.ROW_GROUPS, ("ends", "rows"))
    yield OpImpl(ops.ROW_GROUPS, kernels.build_row_groups, accepts=ops.accepts_row_groups)
    yield OpSchema(route.ROUTE, route.Routing._fields)
    yield OpImpl(route.ROUTE, route.build_route, accepts=route.accepts_route)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield from (ResizeFn(op, ops.linear_shape) for op in (ops.LINEAR, ops.PACKED_LINEAR))
    yield ResizeFn(ops.ROW_GROUPS, ops.row_groups_shapes)
    yield ResizeFn(route.ROUTE, route.route_shapes)
