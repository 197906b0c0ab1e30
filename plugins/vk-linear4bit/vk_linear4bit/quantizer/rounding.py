"""Rounds one matrix, with no sample of its inputs."""

from functools import partial
from typing import Any

import numpy as np

from vk_linear4bit.quantizer.fitting import LARGEST, Fit, guess_importance, round_symmetric
from vk_linear4bit.quantizer.lossless import pack_losslessly
from vk_linear4bit.quantizer.storage import pack_in_chunks
from vkcore.plugin import PackedWeight, VkcoreError, WeightFormat, from_torch, to_torch

_GROUP_SIZES = (32, 64, 128)
_SHORTEST_GROUP = 512  # weights under one float16 scale and offset, which then cost 1/16 of a bit each


def check_group_size(group_size: Any) -> None:
    if type(group_size) is not int or group_size not in _GROUP_SIZES:
        raise VkcoreError(f"group_size must be 32, 64 or 128, not {group_size!r}.")


def is_in_range(weight: np.ndarray) -> bool:
    """Whether float16 scales and offsets can describe the matrix."""
    return all(abs(float(end)) <= LARGEST for end in to_torch(weight).aminmax())


def usual_format(depth: int, bits: int, length: int) -> WeightFormat:
    """The format that `quantize` gives a matrix with no extreme outliers, when `length` weights share a scale."""
    group = next((size for size in range(_SHORTEST_GROUP, depth, length) if depth % size == 0), depth)
    halves, factors = (
        WeightFormat(bits, length, has_offsets=True),
        WeightFormat(bits, group, 0, "float16", True, length),
    )
    return factors if factors.scale_bytes(depth) < halves.scale_bytes(depth) else halves


def quantize(weight: np.ndarray, bits: int, length: int, importance: np.ndarray | None = None) -> PackedWeight:
    """Rounds each weight to its nearest level. `importance` is the cost of an error in each column, if it is known."""
    if bits == 8:
        packed = pack_in_chunks(weight, lambda rows: round_symmetric(rows, bits, length))
    else:
        fit = partial(_fit_rows, bits=bits, length=length, is_guess=importance is None)
        fit = partial(fit, importance=guess_importance(weight) if importance is None else importance)
        format, packed = usual_format(weight.shape[1], bits, length), None
        if format.factor_size:
            packed = pack_in_chunks(weight, partial(fit, groups=weight.shape[1] // format.group_size))
        packed = packed or pack_in_chunks(weight, partial(fit, groups=None))
    assert packed is not None
    return packed


def quantize_without_data(weight: np.ndarray, bits: int, length: int) -> PackedWeight:
    return pack_losslessly(weight, length) or quantize(weight, bits, length)


def _fit_rows(
    rows: np.ndarray, importance: np.ndarray | None, is_guess: bool, bits: int, length: int, groups: int | None
) -> PackedWeight | None:
    """With no `groups` this cannot fail. A guess is trusted only as far as the result still beats plain rounding."""
    for trust in (1, 0.5, 0):
        fit = Fit(rows, importance**trust if trust and importance is not None else None, bits, length)
        if not (rounded := fit.with_factors(groups) if groups else fit.with_halves()):
            return None
        if rounded.beats_plain or not is_guess:
            return rounded.weight
    return None if groups or not rounded else rounded.weight


def dequantized(weight: Any, group_size: int = 32, *, bits: int = 4) -> Any:
    """The float32 torch tensor that the kernels compute with in place of `weight`. Tests use it as a reference.

    `bits` is 8 for quantize="int8". The head of a large vocabulary may have 5, and the report then says so.
    """
    check_group_size(group_size)
    if type(bits) is not int or bits not in (4, 5, 6, 8):
        raise VkcoreError(f"bits must be 4, 5, 6 or 8, not {bits!r}.")
    if weight.ndim != 2 or weight.shape[1] % group_size:
        raise VkcoreError(f"A weight of shape {list(weight.shape)} has no rows of whole groups of {group_size}.")
    array = from_torch(weight)
    is_packed = array.size and is_in_range(array)
    return to_torch(
        quantize_without_data(array, bits, group_size).dequantize() if is_packed else array.astype(np.float32)
    )
