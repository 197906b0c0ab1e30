"""Rotary embeddings of the type `dynamic`, whose rates fall as the text grows past the model's trained length."""

from __future__ import annotations

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class DynamicRope:
    def __init__(self, model: Any) -> None:
        self._configs = {
            name: module.config
            for name, module in model.named_modules()
            if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "inv_freq")
        }
        if not self._configs:
            raise ValueError("it has no rotary embedding of the type `dynamic`")
        # The rates are the same for all texts up to this length.
        self.steady_length: int = min(config.max_position_embeddings for config in self._configs.values())

    def rates(self, text_length: torch.Tensor) -> dict[str, torch.Tensor]:
        """The values that the model's buffers of rates have for a text of that length, by name."""
        compute = ROPE_INIT_FUNCTIONS["dynamic"]
        return {f"{name}.inv_freq": compute(config, seq_len=text_length)[0] for name, config in self._configs.items()}
