"""Gives a shape quantized weights for vkcore, and checks logits against the floats that those weights stand for."""

import gc
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import gguf_files
import numpy as np
from decoder_shapes import (
    Shape,
    cache_argument,
    empty_model,
    float_model,
    float_parameter,
    float_pool,
    is_float,
    picked_rows,
    stack_rows,
)

from vkcore.plugin import PackedWeight, set_packed_weight

OWN = "int4"  # the formats that `quantize="int4"` makes, for which there is no peer
KINDS = (*gguf_files.KINDS, OWN)
_REFERENCE_CHUNK = 2048  # tokens, which bounds the memory that attention takes


@cache
def _own_pool(cols: int, is_head: bool) -> PackedWeight:
    """Only the pool is quantized, since a whole model would take minutes. The quantizer gives a head 5 bits."""
    from vk_linear4bit.quantizer.rounding import quantize_without_data

    return quantize_without_data(float_pool(cols), 5 if is_head else 4, 32)


def quantized_model(shape: Shape, kind: str, gguf_path: Path) -> Any:
    from vk_gguf import load_model
    from vk_llm.skeleton import set_packed_view

    if kind != OWN:
        return load_model(gguf_path)
    model = empty_model(shape)
    for name, weight in list(model.named_parameters()):
        if is_float(name, weight):
            weight.data = float_parameter(shape, name, weight.shape)
            continue
        if weight.ndim == 3:
            path, _, attribute = name.rpartition(".")
            packed = _own_pool(weight.shape[2], False).rows(stack_rows(name, weight.shape).ravel())
            set_packed_view(model.get_submodule(path), attribute, packed, None, tuple(weight.shape), False)
            continue
        packed = _own_pool(weight.shape[1], shape.is_head(name)).rows(picked_rows(name, len(weight)))
        for module in [module for module in model.modules() if module._parameters.get("weight") is weight]:
            set_packed_weight(module, "weight", packed)
    return model


def logit_errors(shape: Shape, kind: str, groups: list[list[tuple[list[int], np.ndarray]]]) -> list[float]:
    """The largest error in each group of checks, over the largest logit. A check is tokens and the logits after them.

    The reference is eager PyTorch in float32, on CUDA if there is a card. It does not read the GGUF file.
    """
    import torch

    error = _checker(shape, kind, "cuda" if torch.cuda.is_available() else "cpu")
    errors = [float(np.max([error(*check) for check in checks])) for checks in groups]
    del error
    gc.collect()
    torch.cuda.empty_cache()  # The next model needs the card's memory.
    return errors


def _checker(shape: Shape, kind: str, device: str) -> Callable[[list[int], np.ndarray], float]:
    import torch

    @cache
    def widened(cols: int, stored: str | bool) -> Any:
        is_own = isinstance(stored, bool)
        rows = _own_pool(cols, stored).dequantize() if is_own else gguf_files.widened_pool(stored, cols)
        return torch.from_numpy(rows).to(device)

    def pool(name: str, cols: int) -> Any:
        return widened(cols, shape.is_head(name) if kind == OWN else gguf_files.type_of(shape, kind, name))

    model = float_model(shape, pool).to(device)

    @torch.no_grad()
    def error(ids: list[int], logits: np.ndarray) -> float:
        past = None
        for tokens in torch.tensor([ids], device=device).split(_REFERENCE_CHUNK, 1):
            result = model(tokens, use_cache=True, logits_to_keep=1, **{cache_argument(model): past})
            past = result[cache_argument(model)]
        expected = result.logits[0, -1].cpu().numpy()
        return float(np.abs(logits - expected).max() / np.abs(expected).max())

    return error
