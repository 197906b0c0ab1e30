"""Builds packed weights a few rows at a time, and changes how they are stored without changing their values."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from vk_linear4bit.quantizer.runs import chunks
from vk_linear4bit.quantizer.threads import map_in_threads
from vkcore.plugin import PackedWeight, WeightFormat


def pack_in_chunks(weight: np.ndarray, pack: Callable[[np.ndarray], PackedWeight | None]) -> PackedWeight | None:
    """Joins what `pack` makes of each few rows, or returns None as soon as `pack` does."""
    first, *others = chunks(weight)
    if not (start := pack(weight[first])) or not others:
        return start
    codes, scales = (np.empty((len(weight), part.shape[1]), np.uint8) for part in (start.codes, start.scales))
    codes[first], scales[first] = start.codes, start.scales

    def fill(rows: slice) -> bool:
        if part := pack(weight[rows]):
            codes[rows], scales[rows] = part.codes, part.scales
        return part is not None

    with closing(map_in_threads(fill, others)) as filled:
        return replace(start, codes=codes, scales=scales) if all(filled) else None


def in_one_format(weights: Sequence[PackedWeight]) -> Sequence[PackedWeight]:
    """The same matrices in a common format, if their codes have one width. Only then can their layers be merged."""
    if len({weight.format for weight in weights}) == 1 or len({weight.format.bits for weight in weights}) > 1:
        return weights
    terms = [scales_and_offsets(weight) for weight in weights]
    with np.errstate(over="ignore"):
        dtype = "float16" if all(np.array_equal(part, part.astype(np.float16)) for part in terms) else "float32"
    bits, length = weights[0].format.bits, weights[0].shape[1] // terms[0].shape[1]
    format = WeightFormat(bits, length, scale_dtype=dtype, has_offsets=True)
    return [
        PackedWeight(format, weight.codes, part.astype(dtype).reshape(len(part), -1).view(np.uint8))
        for weight, part in zip(weights, terms, strict=True)
    ]


def scales_and_offsets(weight: PackedWeight) -> np.ndarray:
    terms = weight.scales_and_offsets()
    return terms if weight.format.has_offsets else np.concatenate([terms, terms * -weight.format.zero], -1)
