"""The formats of compressed-tensors, which LLM Compressor writes.

A layer's tensors say how it is quantized, so the config's lists of targets and of ignored layers need no reading.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from vk_checkpoints.codes import E2M1, float8_levels, powers_of_two, unpack_bits
from vk_checkpoints.errors import damaged, require, unsupported
from vk_checkpoints.layer import FLOAT8, FLOATS, Tensors, module_layers
from vk_checkpoints.matrix import Matrix, in_blocks
from vk_checkpoints.reader import Reader

_METHOD = "compressed-tensors"
_KINDS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")
_FORMATS = [f"{kind}-quantized" for kind in _KINDS]
_INTEGERS = ("int32", "int64")
_ROWS = Callable[[slice], np.ndarray]


def _schemes(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """How each group of layers has its weights quantized."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _check(settings: dict[str, Any]) -> None:
    require(_METHOD, settings, "format", [*_FORMATS, "mixed-precision", *["dense"] * (not _schemes(settings))])
    require(f"{_METHOD} sparsity", settings.get("sparsity_config") or {}, "format", ["dense"])
    require(_METHOD, settings, "moe_sparsity_config", [{}])
    for group in (settings.get("config_groups") or {}).values():
        require(_METHOD, group, "format", [*_FORMATS, *["dense"] * (not group.get("weights"))])
    for scheme in _schemes(settings):
        require(_METHOD, scheme, "type", ["int", "float"])
        require(_METHOD, scheme, "num_bits", range(1, 9))
        require(_METHOD, scheme, "strategy", ["tensor", "channel", "group", "tensor_group", "block"])
    for transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
        # A transform of the weights alone is already part of the stored weights.
        if not all(place["location"] in ("weight_input", "weight_output") for place in transform["apply"]):
            raise unsupported(f"{_METHOD} transforms of activations")


def _blocks(settings: dict[str, Any]) -> list[tuple[int, ...]]:
    sizes = [scheme.get("block_structure") or (1, scheme.get("group_size") or 0) for scheme in _schemes(settings)]
    sizes = [tuple(map(int, size.split("x") if isinstance(size, str) else size)) for size in sizes]
    return [size for size in sizes if min(size) > 0]


def _codes(tensors: Tensors, settings: dict[str, Any]) -> tuple[tuple[int, ...], int, _ROWS, np.ndarray | None]:
    """The matrix's shape, the bits of a code, a reader of rows, and the table if the codes stand for floats."""
    if "weight_packed" not in tensors:
        weight = tensors.take("weight", ("int8", *FLOAT8), (None, None))
        if weight.dtype != np.int8:
            return weight.shape, 8, weight.view(np.uint8).__getitem__, float8_levels(weight.dtype)
        # Narrower integers are stored one to a byte too.
        bits = max(scheme.get("num_bits", 8) for scheme in _schemes(settings) if scheme.get("type", "int") == "int")
        return weight.shape, bits, lambda rows: weight[rows].view(np.uint8) + np.uint8(1 << bits - 1), None
    words = tensors.take("weight_packed", ["int32", "uint8"], (None, None))
    if words.dtype == np.uint8:
        return (len(words), 2 * words.shape[1]), 4, lambda rows: unpack_bits(words[rows], 4), E2M1
    count, depth = tensors.take("weight_shape", _INTEGERS, (2,)).tolist()
    for bits in sorted(scheme.get("num_bits", 8) for scheme in _schemes(settings)):
        if words.shape == (count, -(-depth * bits // 32)):
            return (count, depth), bits, lambda rows: unpack_bits(words[rows], bits)[:, :depth], None  # noqa: B023
    raise damaged(tensors.layer.weight, "is not packed with the num_bits of its quantization_config")


def _scales(tensors: Tensors) -> np.ndarray:
    grid = tensors.take("weight_scale", (*FLOATS, *FLOAT8, "uint8"))
    grid = powers_of_two(grid) if grid.dtype == np.uint8 else grid
    if "weight_global_scale" in tensors:
        with np.errstate(all="ignore"):
            return grid.astype(np.float32) / tensors.take("weight_global_scale", FLOATS).astype(np.float32).item()
    return grid.astype(np.float16) if grid.dtype.name in FLOAT8 else grid


def _zeros(tensors: Tensors, grid: tuple[int, ...], bits: int) -> np.ndarray:
    """The zero points, shifted as the codes are. Older versions of the format did not pack them."""
    zeros = tensors.take("weight_zero_point", ["int32", "int8"])
    if zeros.dtype == np.int32 and len(grid) == 2 and zeros.shape == (-(-grid[0] * bits // 32), grid[1]):
        return unpack_bits(zeros.T, bits).T[: grid[0]]
    zeros = zeros.astype(np.int32) + (1 << bits - 1)
    if zeros.shape != grid or zeros.min() < 0 or zeros.max() >> bits:
        raise damaged(tensors.layer.weight, "has zero points that do not fit its scales and its bits")
    return zeros


def _read(tensors: Tensors, settings: dict[str, Any]) -> Matrix:
    name, blocks = tensors.layer.weight, _blocks(settings)
    shape, bits, codes, table = _codes(tensors, settings)
    grid = _scales(tensors)
    scales, groups = in_blocks(name, grid, shape, blocks)
    zeros: np.ndarray | int = 1 << bits - 1 if table is None else 0
    if table is None and "weight_zero_point" in tensors:
        zeros = in_blocks(name, _zeros(tensors, grid.shape, bits), shape, blocks)[0]
    elif table is None and not any(scheme.get("symmetric", True) for scheme in _schemes(settings)):
        raise damaged(name, "lacks its weight_zero_point")
    elif "weight_zero_point" in tensors and not tensors.left["weight_zero_point"].astype(np.float32).any():
        del tensors.left["weight_zero_point"]
    if "weight_g_idx" in tensors:
        order = tensors.take("weight_g_idx", _INTEGERS, groups.shape)
        groups = groups if (order == -1).all() else order  # It is filled with -1 until an order is chosen.
    return Matrix(name, bits, codes, scales, groups, zeros, table)


READER = Reader(_check, lambda names: module_layers(names, ["weight_packed", "weight_scale"]), _read)
