"""The layouts in which kernels read a convolution's operands.

A constant weight is rearranged once, at load. Any other is rearranged on the GPU, on every call.
"""

import math
from collections.abc import Sequence

import numpy as np

from vkcore.plugin import Call, Shader, Tensor, tuning, walk

PAD_LINES = Shader(__file__, "pad_lines")


def is_direct(shape: Sequence[int], transposed: bool, groups: int) -> bool:
    """Whether a convolution with a weight of this shape has groups too narrow to be worth tiles."""
    outputs, inputs = (shape[1], shape[0] // groups) if transposed else (shape[0] // groups, shape[1])
    is_short = inputs * math.prod(shape[2:]) <= tuning.LONGEST_UNTILED_SUM
    return groups > 1 and outputs < tuning.FEWEST_TILED_GROUP_OUTPUTS and is_short


def _padded_array(array: np.ndarray) -> np.ndarray:
    padded = np.zeros((*array.shape[:-1], _whole_vectors(array.shape[-1])), array.dtype)
    padded[..., : array.shape[-1]] = array
    return padded


def _whole_vectors(width: int) -> int:
    return -(-width // 4) * 4


def pack_tiled(weight: np.ndarray) -> np.ndarray:
    """Rearranges [outputs, inputs, *kernel] as [outputs, *kernel, inputs]."""
    return _padded_array(np.moveaxis(weight, 1, -1))


def pack_transposed(weight: np.ndarray) -> np.ndarray:
    """Rearranges [inputs, outputs, *kernel] as [outputs, *kernel, inputs]."""
    return _padded_array(np.moveaxis(weight, 0, -1))


def pack_direct(weight: np.ndarray) -> np.ndarray:
    """Rearranges [outputs, inputs, *kernel] as [*kernel, inputs, outputs]."""
    return _padded_array(np.moveaxis(weight, (1, 0), (-2, -1)))


def pack_on_gpu(call: Call, weight: Tensor, transposed: bool, groups: int) -> Tensor:
    kernel = range(3, weight.rank + 1)
    grouped = call.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    inputs, outputs = (1, 2) if transposed else (2, 1)
    if is_direct(weight.shape, transposed, groups):
        turned = grouped.permute((*kernel, inputs, 0, outputs))
        return padded(call, call.reshape(turned, (*turned.shape[:-2], groups * turned.shape[-1])), weight.dtype)
    packed = padded(call, grouped.permute((0, outputs, *kernel, inputs)), weight.dtype)
    return call.reshape(packed, (groups * packed.shape[1], *packed.shape[2:]))


def padded(call: Call, x: Tensor, dtype: str) -> Tensor:
    """`x` as a dense tensor whose last axis is padded with zeros to a multiple of four. Any copy has `dtype`."""
    width = x.shape[-1]
    if width % 4 == 0 and x.is_dense and x.extent[0] % 16 == 0:
        return x
    y = call.empty((*x.shape[:-1], _whole_vectors(width)), dtype)
    lines = x.narrow(x.rank - 1, 0, 1)
    call.dispatch(
        PAD_LINES,
        threads=y.numel // 4,
        reads={"x": x},
        writes={"y": y},
        params={"lines": lines.numel, "width": width, "step": x.strides[-1]},
        parts=[walk([lines])],
    )
    return y
