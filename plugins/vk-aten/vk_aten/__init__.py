"""The standard PyTorch operators."""

from collections.abc import Iterator

from vk_aten import (
    copying,
    creation,
    elementwise,
    gathering,
    group_norm,
    lowering,
    masking,
    matmul,
    normalization,
    reductions,
    scans,
    scattering,
    sorting,
    views,
)
from vkcore.plugin import Decomposition, OpImpl, Pass, ResizeFn, hookimpl

VKCORE_API = 1
_MODULES = (
    copying,
    creation,
    elementwise,
    gathering,
    group_norm,
    masking,
    normalization,
    reductions,
    scans,
    scattering,
    sorting,
    views,
)


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    yield from lowering.RECORDS


@hookimpl
def vk_op_impl() -> Iterator[OpImpl]:
    yield from matmul.impls()
    for module in _MODULES:
        yield from module.OPS.impls


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield from matmul.resizers()
    for module in _MODULES:
        yield from module.OPS.resizers


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield from matmul.passes()
    yield Pass("count-from-zero", creation.count_from_zero, phase="finalize")
