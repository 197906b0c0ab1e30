"""AWQ's GEMM format: a word holds the 4-bit codes of eight output features for one input feature."""

from typing import Any

import numpy as np

from vk_checkpoints.codes import unpack_bits
from vk_checkpoints.errors import damaged, require
from vk_checkpoints.layer import FLOATS, Tensors, module_layers
from vk_checkpoints.matrix import Matrix
from vk_checkpoints.reader import Reader

_NIBBLE_OF_FEATURE = [0, 4, 1, 5, 2, 6, 3, 7]


def _check(settings: dict[str, Any]) -> None:
    for key in ("bits", "w_bit"):
        require("AWQ", settings, key, [4])
    for key in ("version", "format", "checkpoint_format"):
        require("AWQ", settings, key, ["gemm"])
    require("AWQ", settings, "rotation", [])
    if settings.get("backend") in ("llm-awq", "llm_awq"):
        require("AWQ", settings, "backend", [])


def _features(words: np.ndarray) -> np.ndarray:
    """Words [inputs, outputs / 8] as codes [outputs, inputs]."""
    nibbles = unpack_bits(np.ascontiguousarray(words.T)[..., None], 4)
    return nibbles.transpose(0, 2, 1)[:, _NIBBLE_OF_FEATURE].reshape(-1, len(words))


def _read(tensors: Tensors, settings: dict[str, Any]) -> Matrix:
    name, words = tensors.layer.weight, tensors.take("qweight", ["int32"], (None, None))
    depth, width = words.shape
    scales = tensors.take("scales", FLOATS, (None, 8 * width))
    zeros = _features(tensors.take("qzeros", ["int32"], (len(scales), width)))
    if depth % len(scales):
        raise damaged(name, f"has {len(scales)} groups, which do not divide its {depth} columns")
    groups = np.arange(depth) // (depth // len(scales))
    return Matrix(name, 4, lambda rows: _features(words[:, rows.start // 8 : rows.stop // 8]), scales.T, groups, zeros)


READER = Reader(_check, lambda names: module_layers(names, ["qweight"]), _read, has_a_row_per_output=True)
