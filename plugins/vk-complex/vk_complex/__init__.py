"""complex64 tensors and Fourier transforms."""

from collections.abc import Iterator
from typing import Any

from vk_complex import fft, overlap_add, pairs
from vk_complex.lowering import lower_complex
from vkcore.plugin import FLOATS, Decomposition, HostOp, OpImpl, OpSchema, Pass, ResizeFn, hookimpl

VKCORE_API = 1


def _istft(*args: Any, **kwargs: Any) -> Any:
    from vk_complex.torch_ops import istft

    return istft(*args, **kwargs)


@hookimpl
def vk_partition_support() -> Iterator[Decomposition]:
    yield Decomposition("aten.istft.default", _istft, early=True)


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("complex-as-reals", lower_complex, phase="lower")


@hookimpl
def vk_op_impl() -> Iterator[HostOp | OpImpl | OpSchema]:
    yield HostOp(pairs.AS_REAL, pairs.as_real, accepts=pairs.accepts)
    yield HostOp(pairs.AS_COMPLEX, pairs.as_complex, accepts=pairs.accepts)
    yield OpSchema(fft.FFT, ("real", "imag", "axis", "size", "onesided", "forward", "normalization"))
    yield OpImpl(fft.FFT, fft.build, dtypes=FLOATS)
    yield OpSchema(overlap_add.OVERLAP_ADD, ("frames", "window", "hop", "start", "length"))
    yield OpImpl(overlap_add.OVERLAP_ADD, overlap_add.build, name="overlap-add", dtypes=FLOATS)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(fft.FFT, fft.resize)
    yield ResizeFn(overlap_add.OVERLAP_ADD, overlap_add.resize)
