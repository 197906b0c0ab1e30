"""The cache of a batch: pools of pages and of states, and the layers through which Transformers uses them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, causal_mask_function

from vk_llm.kv_cache import CacheLayer, LayerMemory


class Places(NamedTuple):
    """Where a step's rows go. `tables` is [batch, width], and the others are [batch, rows]."""

    positions: Tensor
    pages: Tensor
    offsets: Tensor
    tables: Tensor


def as_pool(memory: torch.nn.Module, count: int) -> torch.nn.Module:
    """Gives each buffer room for `count` of what it held: pages, or the states of sequences."""
    for name, buffer in memory.named_buffers():
        setattr(memory, name, buffer.new_zeros((count, *buffer.shape[1:])))
    return memory


class PagedLayer(CacheLayer):
    """Stores new keys and values in their pages, and shows the model each sequence's pages side by side.

    vk-attention rewrites this so that the pages are read where they lie.
    """

    def __init__(self, memory: LayerMemory, page_size: int, places: Places, seen: Tensor) -> None:
        super().__init__(memory, places.tables.shape[1] * page_size, places.positions[0], seen, None)
        self._places = places

    def _store(self, cache: Any, rows: Tensor) -> Tensor:
        cache[self._places.pages, :, self._places.offsets] = rows.transpose(1, 2)
        return cache[self._places.tables].transpose(1, 2).flatten(2, 3)


@contextmanager
def masks_for(positions: Tensor) -> Iterator[None]:
    """Has the model's masks made for rows at `positions`, [batch, rows]. Transformers gives a batch one offset."""
    functions = ALL_MASK_ATTENTION_FUNCTIONS
    wrapped = {kind: partial(_mask, functions[kind], positions) for kind in ("sdpa", "eager")}
    with patch.dict(functions._local_mapping, wrapped):
        yield


def _mask(original: Callable[..., Any], positions: Tensor, /, **arguments: Any) -> Any:
    if getattr(arguments.get("q_offset"), "ndim", 0) != 2:
        return original(**arguments)  # This mask is not for a paged cache.
    rule = arguments.get("mask_function", causal_mask_function)

    def placed(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Any:
        return rule(
            batch, head, positions[batch, query] if arguments.get("use_vmap") else positions[:, None, :, None], key
        )

    return original(**arguments | {"q_offset": 0, "mask_function": placed, "allow_is_causal_skip": False})
