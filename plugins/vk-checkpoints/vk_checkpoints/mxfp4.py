"""The `mxfp4` format of gpt-oss: stacked experts in 4-bit floats, with a power of two for each 32."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from vk_checkpoints.codes import E2M1, powers_of_two, unpack_bits
from vk_checkpoints.layer import Layer, Tensors
from vk_checkpoints.matrix import Matrix
from vk_checkpoints.reader import Reader

_GROUP = 32


def _layers(names: Collection[str]) -> Iterator[Layer]:
    for name in names:
        if name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            roles = {role: f"{weight}_{role}" for role in ("blocks", "scales")}
            yield Layer(weight, {role: name for role, name in roles.items() if name in names})


def _read(tensors: Tensors, settings: dict[str, Any]) -> Matrix:
    blocks = tensors.take("blocks", ["uint8"], (None, None, None, _GROUP // 2))
    experts, count, width = blocks.shape[:3]
    scales = powers_of_two(tensors.take("scales", ["uint8"], blocks.shape[:3])).reshape(-1, width)
    pairs, groups = blocks.reshape(experts * count, -1), np.arange(width * _GROUP) // _GROUP
    name = tensors.layer.weight
    return Matrix(name, 4, lambda rows: unpack_bits(pairs[rows], 4), scales, groups, table=E2M1, experts=experts)


READER = Reader(lambda settings: None, _layers, _read, has_a_row_per_output=True)
