"""The modules that get compiled for the engine. They take the arrays that `engine.layout` describes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from vk_llm.batch_sampler import BatchSampler
from vk_llm.engine import layout
from vk_llm.paged_cache import PagedLayer, Places, as_pool, masks_for
from vk_llm.slot_sampling import SETTINGS_WORDS
from vk_llm.states import HybridLayer, PooledStateLayer
from vk_llm.step import Convention, Probe, Step


class SingleStep(Step):
    """For one sequence, in the cache that `compile_decoder` would give it."""

    def __init__(
        self, model: Any, probe: Probe, context: int, convention: Convention, chunk: int, slots: int = 1
    ) -> None:
        super().__init__(model, probe, context, convention, chunk)
        self.sampler = BatchSampler(probe.vocabulary, slots)

    def forward(self, rows: Tensor, control: Tensor) -> Tensor:  # type: ignore[override]
        positions = rows[layout.POSITIONS, 0]
        offsets = positions - torch.arange(rows.shape[2]) if self.convention.pads else positions[0]
        arguments = self._placement(rows.shape[2], offsets)
        logits = self._last_logits(self._tokens(rows, control), arguments, control[0, layout.TEXT_LENGTH])
        return self.sampler(logits, control[:, :SETTINGS_WORDS])

    def _tokens(self, rows: Tensor, control: Tensor) -> Tensor:
        given = rows[layout.TOKENS]
        return torch.where(given == layout.SAMPLED, self.sampler.tokens[control[:, layout.SLOT, None]], given)


class PagedStep(SingleStep):
    """For a batch of sequences. Its pools have room for `count` pages, states and slots of the sampler."""

    def __init__(self, model: Any, probe: Probe, convention: Convention, page_size: int, count: int) -> None:
        super().__init__(model, probe, page_size, convention, 0, count)
        self.page_size = page_size
        for memory in (*self.layers, *self.states):
            as_pool(memory, count)

    def forward(self, rows: Tensor, control: Tensor, tables: Tensor) -> Tensor:  # type: ignore[override]
        return self.sampler(self.batch_logits(rows, control, tables), control[:, :SETTINGS_WORDS])

    def batch_logits(self, rows: Tensor, control: Tensor, tables: Tensor) -> Tensor:
        places = Places(rows[layout.POSITIONS], rows[layout.PAGES], rows[layout.OFFSETS], tables)
        seen = places.positions - torch.arange(rows.shape[2])
        slots = control[:, layout.SOURCE : layout.TARGET + 1]
        layers: list[Any] = []
        for memory, states in zip(self.layers, self.states, strict=True):
            layer: Any = PagedLayer(memory, self.page_size, places, seen)
            if states.count:
                state_layer = PooledStateLayer(states, places.positions, seen, slots)
                layer = state_layer if memory.key_cache is None else HybridLayer(layer, state_layer)
            layers.append(layer)
        arguments: dict[str, Any] = {
            "cache" if "cache" in self.accepted else "past_key_values": cache_utils.Cache(layers)
        }
        if "position_ids" in self.accepted:
            arguments["position_ids"] = places.positions
        if self.convention.gives_mask:
            arguments["attention_mask"] = torch.ones((tables.shape[0], tables.shape[1] * self.page_size)).long()
        with masks_for(places.positions):
            return self._last_logits(self._tokens(rows, control), arguments)
