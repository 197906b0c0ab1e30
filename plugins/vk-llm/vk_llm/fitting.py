"""Refuses a model whose weights cannot fit the device, from its config alone, before the long work begins.

It counts the fewest bits that the weights can take. The KV cache is checked when the model is loaded.
"""

from __future__ import annotations

import copy
from typing import Any

import torch

import vkcore
from vk_llm.model_classes import auto_class, text_modules
from vk_llm.recipe import Recipe
from vkcore import VkcoreError

# The options that choose how float weights are stored, with the least bits that a weight then takes.
_BITS = {"--precision fp32": 32, "--precision fp16": 16, "--quantize int8": 8.5, "--quantize int4": 4.5}
_FEWEST_PACKED_BITS = 4
_SHARE_FOR_WEIGHTS = 0.9  # An option is suggested only if it leaves the rest for the cache and the activations.


def check_fit(config: Any, recipe: Recipe, device: int | str | None, is_quantized: bool, own_precision: str) -> None:
    """`own_precision` is the one that float weights get if the recipe names none."""
    name, memory = vkcore.device_memory(device)
    try:
        count = count_weights(config, recipe)
    except Exception:  # The model's own code may need real tensors. If it is broken, loading will say how.
        return
    chosen = f"--precision {recipe.precision or own_precision}"
    chosen = chosen if recipe.quantize == "none" else f"--quantize {recipe.quantize}"
    needed = count * (_FEWEST_PACKED_BITS if is_quantized else _BITS[chosen]) / 8
    if needed <= memory:
        return
    sizes = {} if is_quantized else {option: count * bits / 8 for option, bits in _BITS.items()}
    fitting = [f"{option} ({_gib(size)})" for option, size in sizes.items() if size <= _SHARE_FOR_WEIGHTS * memory]
    cure = f"These would fit: {', '.join(fitting)}." if fitting else "No option makes it fit. Choose a smaller model."
    how = "" if is_quantized else f" with {chosen}"
    raise VkcoreError(
        f"The weights of {recipe.source.name} need at least {_gib(needed)}{how}, and {name} has {_gib(memory)}. {cure}"
    )


def count_weights(config: Any, recipe: Recipe) -> int:
    """The elements of the text model's matrices. A tied matrix counts once."""
    with torch.device("meta"):  # The config is copied because building a model writes to it.
        model = auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=recipe.trust_remote_code)
    names = {weight: name for name, weight in model.named_parameters()}
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    weights = torch.nn.ModuleList(text_modules(model)).parameters()
    return sum(weight.numel() for weight in weights if weight.ndim > 1 and names[weight] not in tied)


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
