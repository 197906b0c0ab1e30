"""Convolution and recurrent state: buffers of a fixed size, and the cache layers through which models use them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from vk_llm.compressed import tails_in
from vk_llm.kv_cache import CacheLayer

__all__ = ["Origin", "origin_of"]
# Whether models ask the cache for their state. Those of older versions of Transformers reach into its layers.
READS_STATE = hasattr(cache_utils.Cache, "get_recurrent_state")
_ORIGIN = "vk_llm_origin"


class Origin(NamedTuple):
    """Where a state that the cache gave out is kept. A kernel that takes these can update the state in place."""

    buffer: torch.Tensor  # It holds leftovers of another sequence if the chunk starts at position 0.
    positions: torch.Tensor  # [batch, rows]. A padded chunk repeats its first position, as `inputs` describes.
    # If the buffer is a pool of states: [batch, 2], the slot that each sequence reads and the slot that it writes.
    slots: torch.Tensor | None = None


def origin_of(state: torch.Tensor | None) -> Origin | None:
    """Returns None unless `state` is a tensor exactly as the cache of a decoder's step gave it out."""
    return getattr(state, _ORIGIN, None)


def states_in(layer: Any, kind: str) -> dict[int, torch.Tensor]:
    """The "conv" or "recurrent" states that a layer of Transformers' own cache holds, by their index."""
    return {index: state for index, state in getattr(layer, f"{kind}_states", {}).items() if state is not None}


class StateMemory(torch.nn.Module):
    """One layer's states, as buffers named `conv_0`, `recurrent_0` and so on. `probed` is as for `LayerMemory`."""

    def __init__(self, probed: Any) -> None:
        super().__init__()
        self.count = getattr(probed, "number_of_states", 0)
        for kind in ("conv", "recurrent"):
            for index, state in states_in(probed, kind).items():
                dtype = torch.float32 if state.is_floating_point() else state.dtype
                self.register_buffer(f"{kind}_{index}", torch.zeros(state.shape, dtype=dtype))
        self.has_tails = bool(tails_in(probed))
        for name, tail in tails_in(probed).items():
            self.register_buffer(f"tail_{name}", torch.zeros(tail.shape, dtype=torch.float32))


class StateLayer(cache_utils.LinearAttentionCacheLayerMixin):
    """Always shows the model an earlier state, which is zeros at position 0. `seen` is as for `CacheLayer`.

    With `in_place`, the model sees the buffers of recurrent state themselves. Some write to them for a single token.
    """

    is_compileable = True

    def __init__(self, memory: StateMemory, positions: torch.Tensor, seen: Any, in_place: bool = False) -> None:
        self.memory, self.positions, self.seen, self.number_of_states = memory, positions, seen, memory.count
        self.has_previous_state = dict.fromkeys(range(memory.count), True)
        # Otherwise a model would change the convolution's state in place for a single token, and it has only a copy.
        self.record_past = True
        self.conv_states = {index: self._shown(f"conv_{index}") for index in range(memory.count)}
        self.recurrent_states = {index: self._shown(f"recurrent_{index}", in_place) for index in range(memory.count)}

    def _shown(self, name: str, in_place: bool = False) -> Any:
        if (buffer := getattr(self.memory, name, None)) is None:
            return None
        is_first = self.positions[0] == 0
        state = buffer.masked_fill_(is_first, 0)[:] if in_place else buffer.masked_fill(is_first, 0)
        setattr(state, _ORIGIN, Origin(buffer, self.positions[None]))
        return state

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        pass

    def update_conv_state(self, inputs: torch.Tensor, state_idx: int = 0, **_: Any) -> torch.Tensor:
        """Returns the earlier inputs followed by the new ones, and keeps the last of them."""
        earlier = self.conv_states[state_idx]
        joined = torch.cat([earlier, inputs], dim=-1)
        self.conv_states[state_idx] = latest = joined[..., -earlier.shape[-1] :]
        self._keep(f"conv_{state_idx}", latest)
        return joined

    def update_recurrent_state(self, state: torch.Tensor, state_idx: int = 0, **_: Any) -> torch.Tensor:
        self.recurrent_states[state_idx] = state
        self._keep(f"recurrent_{state_idx}", state)
        return state

    def _keep(self, name: str, state: torch.Tensor) -> None:
        getattr(self.memory, name).copy_(state)

    def increase_count(self, state_idx: int) -> None:
        pass

    def get_seq_length(self) -> Any:
        return self.seen


class PooledStateLayer(StateLayer):
    """For a batch, whose states lie in the `slots` of pools. `positions` is [batch, rows]."""

    def __init__(self, pools: StateMemory, positions: torch.Tensor, seen: Any, slots: torch.Tensor) -> None:
        self._slots = slots
        super().__init__(pools, positions, seen)

    def _shown(self, name: str, *_: Any) -> Any:
        if (pool := getattr(self.memory, name, None)) is None:
            return None
        is_first = self.positions[:, 0] == 0
        state = pool[self._slots[:, 0]].masked_fill(is_first[:, *[None] * (pool.ndim - 1)], 0)
        setattr(state, _ORIGIN, Origin(pool, self.positions, self._slots))
        return state

    def _keep(self, name: str, state: torch.Tensor) -> None:
        pool = getattr(self.memory, name)
        pool[self._slots[:, 1]] = state.to(pool.dtype)


class HybridLayer(CacheLayer, StateLayer):
    """A layer that has states beside its keys and values."""

    def __init__(self, attention: CacheLayer, states: StateLayer) -> None:
        self.__dict__.update(vars(states) | vars(attention), _store=attention._store, _keep=states._keep)
