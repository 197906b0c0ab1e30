"""Convolution, pooling, resampling and grid sampling."""

from collections.abc import Iterator

from vk_conv import col2im, convolution, folding, grid_sampling, pooling, resampling
from vkcore.plugin import OpImpl, Pass, ResizeFn, hookimpl

VKCORE_API = 1
_KERNELS = (col2im, convolution, grid_sampling, pooling, resampling)


@hookimpl
def vk_op_impl() -> Iterator[OpImpl]:
    for module in _KERNELS:
        yield from module.impls()


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    for module in _KERNELS:
        yield from module.resizers()


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield from folding.passes()
