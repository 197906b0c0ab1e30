"""Compiles a stock Transformers causal language model, with a static KV cache and sampling, into one program."""

from __future__ import annotations

import inspect
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import cache_utils

import vkcore
from vk_llm.decoder import DEFAULT_CHUNK, check_sizes, step_inputs
from vk_llm.errors import failing_as
from vk_llm.sampling import GREEDY, SETTINGS_SIZE
from vk_llm.torch_op import sample
from vkcore import VkcoreError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_EXAMPLE_LENGTH = 3  # export fixes a size whose example is 1, or whose range above 1 holds one value


def compile_decoder(model: Any, *, context: int, chunk: int = DEFAULT_CHUNK, **options: Any) -> vkcore.Program:
    """A program for `Decoder`, which takes 1 to `chunk` tokens a call and remembers `context` of them.

    It computes in float32 whatever the checkpoint's dtype. `options` go to `vkcore.compile`.
    """
    check_sizes(context, chunk)
    if any(module.training for module in model.modules()):
        raise VkcoreError("The model is in training mode. Call its eval() first.")
    example = step_inputs(np.zeros((1, _EXAMPLE_LENGTH), np.int64), 0, GREEDY)
    length = torch.export.Dim("length", min=1, max=max(min(chunk, context), _EXAMPLE_LENGTH))
    return vkcore.compile(
        _Step(model, context), tuple(map(torch.tensor, example)), dynamic_shapes=({1: length}, None, None), **options
    )


class _Step(torch.nn.Module):
    """One call of the model, and the choice of the next token. `step_inputs` makes its arguments."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        self.accepted = frozenset(inspect.signature(model.forward).parameters)
        vocabulary, layers = _probe(model)
        self.layers = torch.nn.ModuleList(_LayerMemory(layer, context) for layer in layers)
        self.context = context
        self.register_buffer("token", torch.zeros((), dtype=torch.int64))
        self.register_buffer("logits", torch.zeros(vocabulary, dtype=torch.float32))

    def forward(self, tokens: torch.Tensor, use_sampled: torch.Tensor, control: torch.Tensor) -> torch.Tensor:
        start = control[SETTINGS_SIZE]
        positions = torch.arange(tokens.shape[1]) + start
        cache = cache_utils.Cache(
            layers=[_CacheLayer(memory, self.context, start, positions) for memory in self.layers]
        )
        # The compiler folds these casts away, so no float32 copy of the checkpoint is ever made.
        tensors = chain(self.model.named_parameters(), self.model.named_buffers())
        widened = {name: x.float() for name, x in tensors if x.dtype in (torch.float16, torch.bfloat16)}
        optional = {"position_ids": positions[None], "logits_to_keep": 1}
        arguments = {
            "input_ids": torch.where(use_sampled, self.token, tokens),
            "cache" if "cache" in self.accepted else "past_key_values": cache,
            "use_cache": True,
            **{name: item for name, item in optional.items() if name in self.accepted},
        }
        logits = torch.func.functional_call(self.model, widened, kwargs=arguments).logits[0, -1]
        token = sample(logits, control[:SETTINGS_SIZE])
        self.logits.copy_(logits)
        self.token.copy_(token)
        return token


def _probe(model: Any) -> tuple[int, list[Any]]:
    """The vocabulary's size and the cache's layers, from one token: configs have no common way to state shapes."""
    name = type(model).__name__
    with (
        failing_as(f"{name} does not run", "Give a causal language model with its weights on the CPU."),
        torch.no_grad(),
    ):
        result = model(input_ids=torch.zeros((1, 1), dtype=torch.int64), use_cache=True)
        vocabulary = result.logits.shape[-1]
    cache = next((item for item in result.values() if isinstance(item, cache_utils.Cache)), None)
    layers = getattr(cache, "layers", [])
    if not layers or not all(type(layer) in _PLAIN_LAYERS or type(layer).__name__ == "DummyLayer" for layer in layers):
        raise VkcoreError(f"{name} is not supported: its state is not a plain KV cache. Choose a transformer decoder.")
    return vocabulary, list(layers)


class _LayerMemory(torch.nn.Module):
    def __init__(self, probed: Any, context: int) -> None:
        super().__init__()
        self.register_buffer("key_cache", _zeros(probed.keys, context))
        self.register_buffer("value_cache", _zeros(probed.values, context))


def _zeros(states: torch.Tensor | None, context: int) -> torch.Tensor | None:
    """None for a layer that keeps nothing. NumPy's zeros take no memory until written, and the host never writes."""
    if states is None:
        return None
    return torch.from_numpy(np.zeros((*states.shape[:2], context, states.shape[3]), np.float32))


class _CacheLayer(cache_utils.CacheLayerMixin):
    """A static cache layer that is told its position. It has full length even where a mask keeps a sliding window."""

    is_compileable = True
    is_sliding = False

    def __init__(self, memory: _LayerMemory, context: int, start: torch.Tensor, positions: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values = memory.key_cache, memory.value_cache
        self.max_cache_len, self.start, self.positions = context, start, positions
        self.is_initialized, self.is_updated = True, False

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_updated = True
        return self.keys.index_copy_(2, self.positions, keys), self.values.index_copy_(2, self.positions, values)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.max_cache_len, 0

    def get_seq_length(self) -> torch.Tensor:
        return self.start + self.positions.shape[0] if self.is_updated else self.start

    def get_max_length(self) -> int:
        return self.max_cache_len
