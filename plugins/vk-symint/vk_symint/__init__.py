"""Handles integers that change between calls: their arithmetic, `.item()`, and slices that start at them."""

from collections.abc import Iterator

from vk_symint import host_reads, scalars, slice_sizes, windows
from vkcore.plugin import HostOp, OpImpl, OpSchema, Pass, ResizeFn, hookimpl

VKCORE_API = 1


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("host_reads", host_reads.read_on_host, phase="simplify")
    yield Pass("slice_sizes", slice_sizes.compute_slice_sizes, phase="simplify")
    yield Pass("windows", windows.use_windows, phase="finalize", before=["prepack"])


@hookimpl
def vk_op_impl() -> Iterator[HostOp | OpImpl | OpSchema]:
    yield from scalars.scalar_ops()
    yield from host_reads.tensor_ops()
    yield from slice_sizes.size_ops()
    yield from windows.window_ops()


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield from windows.window_resizers()
