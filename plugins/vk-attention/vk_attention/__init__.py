"""Fused attention with a KV cache."""

from collections.abc import Iterator
from functools import partial

from vk_attention import general, head_norms, kernels, ops, paged, rewrite, spelled_out
from vkcore.plugin import Bound, OpImpl, OpSchema, Pass, Pattern, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    return spelled_out.patterns()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("grouped-heads", rewrite.lower_attention)
    yield Pass("cache-write", rewrite.fuse_cache_writes, after=["grouped-heads"])
    yield Pass("paged-cache", paged.fuse_paged_caches, after=["grouped-heads"])
    yield Pass("cache-rotation", rewrite.fuse_rotations, after=["cache-write", "paged-cache", "partial-rotation"])
    # What may be stored as halves is decided before this phase, while the norms' bounds can still be seen.
    yield Pass("head-norms", head_norms.fuse_head_norms, phase="finalize", before=["prepack"])


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield from ops.SCHEMAS
    operands = ("query", "key", "value")
    for op, build, accepts, halves in (
        (ops.SDPA, general.build_sdpa, ops.accepts_sdpa, operands),
        (ops.ATTENTION, kernels.build_attention, ops.accepts_attention, operands),
        (ops.CACHED, kernels.build_cached, ops.accepts_attention, (*operands, *ops.CACHES)),
        (ops.WITH_SINKS, kernels.build_attention, ops.accepts_attention, operands),
        (ops.CACHED_WITH_SINKS, kernels.build_cached_with_sinks, ops.accepts_attention, (*operands, *ops.CACHES)),
        (ops.PAGED_READ, kernels.build_attention, ops.accepts_attention, operands),
        (ops.PAGED, kernels.build_cached, ops.accepts_attention, (*operands, *ops.CACHES)),
    ):
        # The result is an average of values. A cache is taken to hold only what this op wrote to it.
        yield OpImpl(op, build, accepts=accepts, half_args=halves, bound=lambda node, of: Bound(of(node["value"]).peak))
    yield OpImpl(ops.NORMED, kernels.build_cached, accepts=ops.accepts_attention)
    yield OpImpl(ops.SPANS, kernels.build_spans)
    yield OpImpl(ops.SLOTS, kernels.build_slots)
    yield OpImpl(ops.PLACES, kernels.build_places, half_args=("cache",))


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(ops.SDPA, general.sdpa_shape)
    yield ResizeFn(ops.ATTENTION, ops.attention_shape)
    yield ResizeFn(ops.CACHED, ops.cached_shape)
    yield ResizeFn(ops.NORMED, ops.cached_shape)
    yield ResizeFn(ops.WITH_SINKS, partial(ops.shape_with_sinks, ops.attention_shape))
    yield ResizeFn(ops.CACHED_WITH_SINKS, partial(ops.shape_with_sinks, ops.cached_shape))
    yield ResizeFn(ops.SPANS, ops.spans_shape)
    yield ResizeFn(ops.SLOTS, ops.slots_shape)
    yield ResizeFn(ops.PAGED, ops.paged_shape)
    yield ResizeFn(ops.PAGED_READ, ops.paged_read_shape)
    yield ResizeFn(ops.PLACES, ops.places_shape)
