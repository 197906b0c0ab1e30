"""Fused attention with a KV cache."""

from collections.abc import Iterator

from vk_attention import general, kernels, ops, rewrite, spelled_out
from vkcore.plugin import OpImpl, OpSchema, Pass, Pattern, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    return spelled_out.patterns()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("grouped-heads", rewrite.lower_attention)
    yield Pass("cache-write", rewrite.fuse_cache_writes, after=["grouped-heads"])
    yield Pass("cache-rotation", rewrite.fuse_rotations, after=["cache-write", "partial-rotation"])


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield from ops.SCHEMAS
    operands = ("query", "key", "value")
    yield OpImpl(ops.SDPA, general.build_sdpa, accepts=ops.accepts_sdpa, half_args=operands)
    yield OpImpl(ops.ATTENTION, kernels.build_attention, accepts=ops.accepts_attention, half_args=operands)
    yield OpImpl(ops.CACHED, kernels.build_cached, accepts=ops.accepts_attention, half_args=(*operands, *ops.CACHES))
    yield OpImpl(ops.SPANS, kernels.build_spans)
    yield OpImpl(ops.SLOTS, kernels.build_slots)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(ops.SDPA, general.sdpa_shape)
    yield ResizeFn(ops.ATTENTION, ops.attention_shape)
    yield ResizeFn(ops.CACHED, ops.cached_shape)
    yield ResizeFn(ops.SPANS, ops.spans_shape)
    yield ResizeFn(ops.SLOTS, ops.slots_shape)
