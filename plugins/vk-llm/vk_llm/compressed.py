"""The cache of sparse attention, in which an indexer chooses the earlier tokens that each new one attends to.

Beside its keys and values, such a layer keeps named streams with one entry for each group of tokens. A stream may also
have a tail: the tokens of the group that is not yet complete.
"""

from __future__ import annotations

from typing import Any

import torch
from transformers import cache_utils


def streams_in(probed: Any) -> dict[str, torch.Tensor]:
    """The streams of a layer of Transformers' own cache, each as [1, groups, width]."""
    return getattr(probed, "compressed_states", {})


def tails_in(probed: Any) -> dict[str, torch.Tensor]:
    return getattr(probed, "compression_tails", {})


class StepCache(cache_utils.Cache):
    """`memories` and `states` hold each layer's buffers of streams and of tails. The new tokens go to `positions`."""

    def __init__(self, layers: list[Any], memories: Any, states: Any, positions: torch.Tensor) -> None:
        super().__init__(layers)
        self._memories, self._states, self._positions = memories, states, positions

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> torch.Tensor | None:
        tail = getattr(self._states[layer_idx], f"tail_{name}", None)
        return None if tail is None else tail.masked_fill(self._positions[0] == 0, 0)

    def update_compressed_states(
        self,
        states: torch.Tensor,
        layer_idx: int,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Stores `states` from the first group that is incomplete, and returns a slot for each group of the context."""
        if tail is not None:
            getattr(self._states[layer_idx], f"tail_{name}").copy_(tail)
        stream = getattr(self._memories[layer_idx], f"stream_{name}")
        slots = torch.arange(states.shape[1]) + self._positions[0] // group_size
        stream = stream.index_copy_(2, slots, states[:, None])[:, 0]
        return stream if group_size == 1 else stream[:, : (stream.shape[1] + group_size - 1) // group_size]
