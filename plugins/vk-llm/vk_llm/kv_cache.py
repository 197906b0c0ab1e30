"""The KV cache: buffers of a fixed length, and the cache layers through which Transformers reads and writes them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from transformers import cache_utils

from vk_llm.compressed import streams_in


class LayerMemory(torch.nn.Module):
    """One layer's keys and values for `context` tokens. `probed` is that layer's cache after an eager call.

    With `ring_chunk`, a sliding-window layer holds only its window and a chunk of that many tokens.
    """

    key_cache: torch.Tensor
    value_cache: torch.Tensor

    def __init__(self, probed: Any, context: int, ring_chunk: int = 0) -> None:
        super().__init__()
        self.is_ring = bool(ring_chunk and window_of(probed))
        length = window_of(probed) + ring_chunk - 1 if self.is_ring else context
        self.register_buffer("key_cache", _zeros(getattr(probed, "keys", None), length))
        self.register_buffer("value_cache", _zeros(getattr(probed, "values", None), length))
        for name, stream in streams_in(probed).items():  # A slot for each token, as every such buffer has.
            self.register_buffer(f"stream_{name}", _zeros(stream[:, None], context))


def window_of(probed: Any) -> int:
    """How many tokens a layer of Transformers' own cache lets a token see, or 0 if it has no such limit."""
    return probed.sliding_window if getattr(probed, "is_sliding", False) and probed.keys is not None else 0


def _zeros(states: torch.Tensor | None, context: int) -> torch.Tensor | None:
    """Returns None for a layer that stores nothing. NumPy's zeros take no memory as long as nobody writes to them."""
    if states is None:
        return None
    return torch.from_numpy(np.zeros((*states.shape[:2], context, states.shape[3]), np.float32))


class CacheLayer(cache_utils.CacheLayerMixin):
    """Stores new keys and values at `positions`, and shows the model all `context` slots.

    `seen` is what the model is told of the number of earlier tokens, which it adds to each row's index to find that
    row's slot. In a sliding-window layer, the model's mask hides the old tokens.

    Slot i shows the token at position i. If `shown` is given, it shows the token at position `shown[i]` instead.
    """

    is_compileable = True
    is_sliding = False

    def __init__(
        self, memory: LayerMemory, context: int, positions: torch.Tensor, seen: Any, shown: torch.Tensor | None
    ) -> None:
        super().__init__()
        self.keys, self.values = memory.key_cache, memory.value_cache
        self.max_cache_len, self.positions, self.seen, self.shown = context, positions, seen, shown
        self.is_initialized, self.is_updated = True, False

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_updated = True
        return self._store(self.keys, keys), self._store(self.values, values)

    def _store(self, cache: Any, rows: torch.Tensor) -> torch.Tensor:
        cache = cache.index_copy_(2, self.positions, rows)
        return cache if self.shown is None else cache.index_select(2, self.shown)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> Any:
        return self.seen + self.positions.shape[0] if self.is_updated else self.seen

    def get_max_length(self) -> int:
        return self.max_cache_len


class RingLayer(CacheLayer):
    """A sliding-window layer that keeps the token at position p in slot p modulo the number of slots."""

    def __init__(self, memory: LayerMemory, positions: torch.Tensor, seen: Any) -> None:
        slots = memory.key_cache.shape[2]
        super().__init__(memory, slots, positions % slots, seen, None)
        self.is_sliding, self._unwrapped = True, positions

    def get_mask_sizes(self, *_: Any) -> tuple[int, Any]:
        """Transformers adds the second result to each slot's index, to find the position of the token there."""
        slots, newest = torch.arange(self.max_cache_len), self._unwrapped[-1]
        held = newest - (newest - slots) % self.max_cache_len
        # A slot that this sequence has not reached is said to lie in the future, which the mask hides.
        return self.max_cache_len, torch.where(held < 0, slots, held) - slots
