"""Finds and fuses rotary embeddings."""

from collections.abc import Iterator

from vk_rope.kernel import ROPE, build_rope, rope_shape
from vk_rope.rewrite import patterns, widen_partial_rotations
from vkcore.plugin import FLOATS, OpImpl, Pass, Pattern, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pattern() -> Iterator[Pattern]:
    return patterns()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("partial-rotation", widen_partial_rotations)


@hookimpl
def vk_op_impl() -> Iterator[OpImpl]:
    yield OpImpl(ROPE, build_rope, dtypes=FLOATS, half_args=(0,))


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(ROPE, rope_shape)
