"""The `fp8` format: float8 weights, with a scale for each block, for each row or for the whole matrix."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from vk_checkpoints.codes import float8_levels, powers_of_two
from vk_checkpoints.errors import damaged, require
from vk_checkpoints.layer import FLOAT8, FLOATS, Layer, Tensors
from vk_checkpoints.matrix import Matrix, in_blocks
from vk_checkpoints.reader import Reader

_DEFAULT_BLOCK = (128, 128)


def _check(settings: dict[str, Any]) -> None:
    require("FP8", settings, "expert_dtype", ["fp8"])
    require("FP8", settings, "scale_fmt", ["float", "ue8m0"])
    # GPTQModel's format of the same name gives the stored scale another meaning.
    require("FP8", settings, "weight_scale_semantics", [])
    block = settings.get("weight_block_size") or _DEFAULT_BLOCK
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block):
        require("FP8", settings, "weight_block_size", [])


def _layers(names: Collection[str]) -> Iterator[Layer]:
    for name in names:
        for scale in (f"{name}_scale_inv", f"{name}_scale"):  # Either one multiplies the weights.
            if scale in names:
                yield Layer(name, {"weight": name, "scale": scale})
                break


def _read(tensors: Tensors, settings: dict[str, Any]) -> Matrix:
    name, weight = tensors.layer.weight, tensors.take("weight", FLOAT8)
    if weight.ndim not in (2, 3):
        raise damaged(name, "is no matrix")
    grid = tensors.take("scale", (*FLOATS, "uint8"))
    grid = powers_of_two(grid) if grid.dtype == np.uint8 else grid
    scales, groups = in_blocks(name, grid, weight.shape, [settings.get("weight_block_size") or _DEFAULT_BLOCK])
    codes, experts = weight.view(np.uint8).reshape(-1, len(groups)), len(weight) if weight.ndim == 3 else 0
    return Matrix(name, 8, codes.__getitem__, scales, groups, table=float8_levels(weight.dtype), experts=experts)


READER = Reader(_check, _layers, _read)
