"""Finds and fuses rotary embeddings."""

from collections.abc import Iterator

from vk_rope.kernel import ROPE, build_rope, rope_bound, rope_shape
from vk_rope.rewrite import patterns, widen_partial_rotations
from vkcore.plugin import FLOATS, OpImpl, OpSchema, Pass, Pattern, ResizeFn, Trait, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    return patterns()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("partial-rotation", widen_partial_rotations)


@hookimpl
def vk_op_impl() -> Iterator[OpImpl | OpSchema]:
    yield OpSchema(ROPE, ("x", "cos", "sin", "interleaved", "rotated"), traits=[Trait.ROTARY_EMBEDDING])
    yield OpImpl(ROPE, build_rope, dtypes=FLOATS, half_args=["x"], bound=rope_bound)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(ROPE, rope_shape)
