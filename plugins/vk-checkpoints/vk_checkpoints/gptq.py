"""GPTQ's format: the codes of one output feature run down a column of words, and `g_idx` gives each input's group."""

from typing import Any

import numpy as np

from vk_checkpoints.codes import unpack_bits
from vk_checkpoints.errors import damaged, require, unsupported
from vk_checkpoints.layer import FLOATS, Tensors, module_layers
from vk_checkpoints.matrix import Matrix
from vk_checkpoints.reader import Reader

_BITS = (2, 3, 4, 8)
_FORMAT_KEYS = ("checkpoint_format", "format")


def _check(settings: dict[str, Any]) -> None:
    for part in (settings, *filter(None, (settings.get("dynamic") or {}).values())):
        require("GPTQ", part, "bits", _BITS)
        require("GPTQ", part, "pack_dtype", ["int32", "torch.int32"])
        for key in _FORMAT_KEYS:
            require("GPTQ", part, key, ["gptq", "gptq_v2"])
    for key in ("is_marlin_format", "rotation", "adapter"):
        require("GPTQ", settings, key, [False, {}])


def _zero_points(words: np.ndarray, bits: int, is_v2: bool) -> np.ndarray:
    """The first version of the format stores each zero point less one."""
    if is_v2:
        return unpack_bits(words, bits)
    if 32 % bits:
        return unpack_bits(words, bits) + 1 & (1 << bits) - 1
    # The ones are subtracted from whole words, so a zero point of 0 has borrowed from its neighbour.
    return unpack_bits(words.view(np.uint32) + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), bits)


def _read(tensors: Tensors, settings: dict[str, Any]) -> Matrix:
    name, words = tensors.layer.weight, tensors.take("qweight", ["int32"], (None, None))
    count = words.shape[1]
    scales = tensors.take("scales", FLOATS, (None, count))
    zeros = tensors.take("qzeros", ["int32"], (len(scales), None))
    # Layers of one model may differ in bits and groups, so both are read from the shapes.
    bits = zeros.shape[1] * 32 // count
    if bits not in _BITS or len(words) * 32 % bits:
        raise unsupported(f"GPTQ layers shaped like {name}")
    depth, size = len(words) * 32 // bits, settings.get("group_size") or -1
    if "g_idx" in tensors:
        groups = tensors.take("g_idx", ["int32", "int64"], (depth,))
    elif settings.get("desc_act") and len(scales) > 1 and not settings.get("static_groups"):
        raise damaged(name, "lacks its g_idx")
    else:
        groups = np.arange(depth) // (size if -(-depth // size) == len(scales) else -(-depth // len(scales)))
    is_v2 = any(str(settings.get(key)).lower() == "gptq_v2" for key in _FORMAT_KEYS)
    zeros = _zero_points(zeros, bits, is_v2)[:, :count]
    return Matrix(name, bits, lambda rows: unpack_bits(words[:, rows].T, bits), scales.T, groups, zeros.T)


READER = Reader(_check, lambda names: module_layers(names, ["qweight"]), _read, has_a_row_per_output=True)
