"""The 4-bit format.

A weight [N, K] becomes `packed`, uint8 [N, K / 2], and `scales`, float16 [N, K / group]. An element is
(nibble - 8) * scale. In each 32-bit word nibble j holds element 2j and nibble j + 4 holds element 2j + 1, so that one
shift and mask yields two neighbouring halves.
"""

from typing import Any

import numpy as np

from vkcore.plugin import VkcoreError, from_torch, to_torch

GROUP_SIZES = (32, 64, 128)
_ELEMENT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]
_CHUNK_ELEMENTS = 1 << 20


def check_group_size(group_size: Any) -> None:
    if type(group_size) is not int or group_size not in GROUP_SIZES:
        raise VkcoreError(f"group_size must be 32, 64 or 128, not {group_size!r}.")


def quantize(weight: np.ndarray, group_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns (packed, scales). Each group's largest element by magnitude maps to -8, so all 16 levels are used."""
    import torch

    rows, depth = weight.shape
    packed, scales = np.empty((rows, depth // 2), np.uint8), np.empty((rows, depth // group_size), np.float16)
    step = max(1, _CHUNK_ELEMENTS // depth)
    floats = torch.empty(min(step, rows), depth, dtype=torch.float32)  # reused, as fresh pages cost more than the sums
    for start in range(0, rows, step):
        part = to_torch(weight[start : start + step])
        groups = floats[: len(part)].copy_(part).view(-1, group_size)
        high, low = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
        scale = torch.where(high > -low, high, low) / -8
        inverse = scale.reciprocal().nan_to_num_(posinf=0, neginf=0)
        levels = groups.mul_(inverse).add_(8.5).clamp_(0, 15).to(torch.int8).view(torch.int64)
        # Each int64 holds eight levels, one in each byte. The next two lines join them in pairs, in bytes 0, 1, 4
        # and 5. The two lines after that move those to bytes 0, 2, 1 and 3 of a 32-bit word.
        levels |= levels >> 12
        levels &= 0xFFFF_0000_FFFF
        words = (levels & 0xFF_0000_00FF) | (levels & 0xFF00_0000_FF00) << 8
        words = (words | words >> 24 & 0xFF00_FF00).to(torch.int32)
        packed[start : start + step] = words.view(torch.uint8).reshape(-1, depth // 2).numpy()
        scales[start : start + step] = scale.half().reshape(-1, depth // group_size).numpy()
    return packed, scales


def dequantized(weight: Any, group_size: int = 32) -> Any:
    """The float32 torch tensor that the kernels compute with in place of `weight`. Tests use it as a reference."""
    import torch

    check_group_size(group_size)
    if weight.ndim != 2 or weight.shape[1] % group_size:
        raise VkcoreError(f"A weight of shape {list(weight.shape)} has no rows of whole groups of {group_size}.")
    packed, scales = map(torch.from_numpy, quantize(from_torch(weight), group_size))
    levels = torch.empty(packed.numel() // 4, 8, dtype=torch.uint8)
    levels[:, _ELEMENT_OF_NIBBLE] = torch.stack([packed & 15, packed >> 4], -1).reshape(-1, 8)
    return levels.reshape(-1, group_size).float().sub_(8).mul_(scales.reshape(-1, 1)).reshape(weight.shape)
