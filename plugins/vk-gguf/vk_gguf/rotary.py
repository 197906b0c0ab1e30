"""The rotary embedding that a file's keys and tensors describe."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gguf import Keys

from vk_gguf import hybrids
from vk_gguf.header import Header
from vk_gguf.metadata import CURE
from vk_gguf.tensors import check_type, read_vector
from vkcore import VkcoreError

DEFAULT_BASE = 10000.0
DIVISORS = "rope_freqs.weight"  # Llama 3 divides each rate by one of these
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
_OLD_FACTOR = "{arch}.rope.scale_linear"


def rotary_tensors(model_type: str) -> tuple[str, ...]:
    """The tensors that are settings of this model's rotary embedding, and not weights."""
    return {"llama": (DIVISORS,), "phi3": (_SHORT, _LONG)}.get(model_type, ())


def rope_parameters(header: Header, model_type: str, head_size: int) -> dict[str, Any]:
    """The field of that name in a config of Transformers."""
    metadata, keys = header.metadata, Keys.Rope
    found: dict[str, Any] = {"rope_type": "default", "rope_theta": metadata.positive(keys.FREQ_BASE, DEFAULT_BASE)}
    context = metadata.size(Keys.LLM.CONTEXT_LENGTH)
    original = metadata.size(keys.SCALING_ORIG_CTX_LEN, context)
    kind = metadata.get(keys.SCALING_TYPE, str, "linear")
    factor = metadata.get(keys.SCALING_FACTOR, float, 0) or metadata.get(_OLD_FACTOR, float, 0) or 1.0
    metadata.raw(keys.SCALING_FINETUNED)  # it only tells how the model was trained
    if factor < 0:
        metadata.refuse(keys.SCALING_FACTOR, "it must be above 0")
    width = head_size
    if model_type in ("phi3", *hybrids.MODEL_TYPES):
        width = metadata.size(keys.DIMENSION_COUNT, head_size)
        if width > head_size or width % 2:
            metadata.refuse(keys.DIMENSION_COUNT, f"it must be even, and at most {head_size}")
        # Transformers multiplies this by the size of a head and rounds down.
        found["partial_rotary_factor"] = min(math.nextafter(width / head_size, 2), 1.0)
    metadata.expect(keys.DIMENSION_COUNT, width)
    if model_type in hybrids.MODEL_TYPES:
        # The first three sections turn with a picture's time, row and column, which for text are all its position.
        sections = metadata.array(keys.DIMENSION_SECTIONS, (int,), 4, [width // 2, 0, 0, 0])
        if sections[3] or sum(sections) != width // 2:
            metadata.refuse(keys.DIMENSION_SECTIONS, f"the first three must add up to {width // 2}, with 0 after them")
    if model_type == "phi3":
        if kind != "none" and factor != 1:
            metadata.refuse(keys.SCALING_FACTOR, "Phi-3 is scaled only by its tensors of factors")
        if _SHORT in header.tensors or _LONG in header.tensors:
            return found | {
                "rope_type": "longrope",
                "short_factor": read_divisors(header, _SHORT, width).tolist(),
                "long_factor": read_divisors(header, _LONG, width).tolist(),
                "factor": context / original,
                "original_max_position_embeddings": original,
                "attention_factor": metadata.positive(keys.SCALING_ATTN_FACTOR, 1.0),
            }
    if kind == "yarn" and model_type != "phi3":
        if DIVISORS in header.tensors:
            metadata.refuse(keys.SCALING_TYPE, f"it cannot be combined with {DIVISORS}")
        return found | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original,
            "attention_factor": (1 + 0.1 * math.log(factor)) * metadata.positive(keys.SCALING_ATTN_FACTOR, 1.0),
            "beta_fast": metadata.positive(keys.SCALING_YARN_BETA_FAST, 32.0),
            "beta_slow": metadata.positive(keys.SCALING_YARN_BETA_SLOW, 1.0),
        }
    metadata.expect(keys.SCALING_ATTN_FACTOR, 1.0)
    if kind not in ("none", "linear"):
        metadata.refuse(keys.SCALING_TYPE, "this architecture does not support it")
    return found if kind == "none" or factor == 1 else found | {"rope_type": "linear", "factor": factor}


def read_divisors(header: Header, name: str, width: int) -> np.ndarray:
    """A tensor with a number for each pair of the `width` columns that rotate."""
    tensor = header.tensors.get(name)
    if tensor and tensor.shape == (width // 2,):
        check_type(tensor)
        if (divisors := read_vector(tensor)).min() > 0:
            return divisors
    raise VkcoreError(f"{header.metadata.name} is damaged: {name} must hold {width // 2} positive numbers. {CURE}")
