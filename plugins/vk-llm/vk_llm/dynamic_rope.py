"""Rotary embeddings whose rates depend on the text's length, once that passes the length the model was trained for.

With the type `dynamic` the rates fall with every further token. With `longrope` they switch once, to a second set.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

FOLLOWS_LENGTH = ("dynamic", "longrope")


class DynamicRope:
    def __init__(self, model: Any) -> None:
        modules = {
            f"{name}.inv_freq": module
            for name, module in model.named_modules()
            if getattr(module, "rope_type", None) in FOLLOWS_LENGTH and hasattr(module, "inv_freq")
        }
        kinds = {(module.rope_type, _steady_length(module)) for module in modules.values()}
        if len(kinds) != 1:
            raise ValueError("it does not have one kind of rotary embedding that depends on the text's length")
        # The rates are the same for all texts up to `steady_length`.
        ((kind, self.steady_length),) = kinds
        self.switches_once: bool = kind == "longrope"
        self._configs = {name: module.config for name, module in modules.items()}

    def rates(self, text_length: torch.Tensor) -> dict[str, torch.Tensor]:
        """The values that the model's buffers of rates have for a text of that length, by name."""
        return {name: self._rates(config, text_length) for name, config in self._configs.items()}

    def _rates(self, config: Any, text_length: torch.Tensor) -> torch.Tensor:
        if not self.switches_once:
            return ROPE_INIT_FUNCTIONS["dynamic"](config, seq_len=text_length)[0]
        short, long = (ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=self.steady_length + more)[0] for more in (0, 1))
        return torch.where(text_length > self.steady_length, long, short)


def _steady_length(rotary: Any) -> int:
    if rotary.rope_type == "longrope":
        return rotary.config.rope_parameters["original_max_position_embeddings"]
    return rotary.config.max_position_embeddings
