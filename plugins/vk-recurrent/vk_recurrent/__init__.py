"""Layers that carry a state from token to token: the gated delta rule, Mamba's scans, and causal convolutions."""

from collections.abc import Iterator

from vk_recurrent import kernels, ops
from vkcore.plugin import OpImpl, OpSchema, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield from ops.SCHEMAS
    yield OpImpl(ops.CONVOLUTION, kernels.build_convolution, accepts=ops.accepts)
    yield OpImpl(ops.DELTA_RULE, kernels.build_delta_rule, accepts=ops.accepts)
    yield OpImpl(ops.SELECTIVE_SCAN, kernels.build_selective_scan, accepts=ops.accepts)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(ops.CONVOLUTION, ops.convolution_shapes)
    yield ResizeFn(ops.DELTA_RULE, ops.delta_rule_shapes)
    yield ResizeFn(ops.SELECTIVE_SCAN, ops.selective_scan_shapes)
