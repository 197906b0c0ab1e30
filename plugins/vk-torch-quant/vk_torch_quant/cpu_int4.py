"""Reads the weights of PyTorch's 4-bit product for CPUs, whose layout depends on the processor's vector width."""

import numpy as np

from vk_torch_quant.coded import Coded, Unfit
from vkcore.plugin import to_torch

CPU_INT4 = "aten._weight_int4pack_mm_for_cpu.default"
# The rows in a block, and whether a byte holds rows that lie half a block apart rather than neighbours.
_LAYOUTS = ((64, True), (32, True), (32, False))


def read_cpu_int4(packed: np.ndarray, scales_and_offsets: np.ndarray) -> Coded:
    """`packed` is uint8 [rows, depth / 2], and the floats are [groups, rows, 2]."""
    import torch

    for block, is_split in _LAYOUTS:
        starts = range(0, len(packed), block)
        codes = np.concatenate([_unpacked(packed[start : start + block], block, is_split) for start in starts])
        # PyTorch has no op that unpacks, but its packer can tell whether this layout is the one in use.
        if np.array_equal(torch.ops.aten._convert_weight_to_int4pack_for_cpu(to_torch(codes).int(), 1), packed):
            break
    else:
        raise Unfit("PyTorch packed it in a layout that is not known")
    scales, offsets = scales_and_offsets.transpose(2, 1, 0)[..., None]
    groups = Coded.of(codes.reshape(*scales.shape[:2], -1), np.arange(-8, 8)).times(scales).plus(offsets)
    return groups.rearranged(lambda array: array.reshape(codes.shape))


def _unpacked(part: np.ndarray, block: int, is_split: bool) -> np.ndarray:
    columns = part.reshape(-1, len(part) // 2)
    return np.stack([columns & 15, columns >> 4], 1 if is_split and len(part) == block else 2).reshape(-1, len(part)).T
