"""The modules that get compiled for an encoder-decoder model. They take the arrays that `layout` describes."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from vk_llm.batch_sampler import BatchSampler
from vk_llm.engine.layout import SAMPLED
from vk_llm.kv_cache import CacheLayer, LayerMemory
from vk_llm.seq2seq import layout
from vk_llm.slot_sampling import SETTINGS_WORDS
from vkcore import VkcoreError

_PLAIN_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class Seq2SeqStep(torch.nn.Module):
    """For a source of one fixed size, such as `example`. The decoder has room for `context` tokens.

    `rules` is a module that adjusts the logits. It is called with them, [vocabulary]; the tokens that the decoder has
    read, [context], which mean nothing beyond the newest; the newest's position; and that of the reply's first token.
    """

    history: Tensor

    def __init__(self, model: Any, example: Tensor, context: int, rules: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.rules = model, rules
        self.counts_in_python = False  # whether the cache gives its number of tokens as an integer, not a tensor
        self._accepted = frozenset(inspect.signature(model.forward).parameters)
        with torch.no_grad():
            encoded = model.get_encoder()(example)
            result = self._first_call(encoded, None)
        self._encoded_class, self._width = type(encoded), encoded[0].shape[-1]
        self.vocabulary = result.logits.shape[-1]
        cache = _cache_in(result)
        if not cache or any(type(layer) not in _PLAIN_LAYERS for layer in cache.self_attention_cache.layers):
            raise VkcoreError(
                f"{type(model).__name__} is not supported: it does not keep keys and values in an encoder-decoder "
                "cache of Transformers. Choose another model."
            )
        own, cross = _filled(cache.self_attention_cache), _filled(cache.cross_attention_cache)
        room = self._source_room(encoded[0].shape[1], context)
        self.layers: Any = torch.nn.ModuleList(LayerMemory(layer, context) for layer in own)
        self.cross: Any = torch.nn.ModuleList(LayerMemory(layer, room) for layer in cross)
        self.sampler = BatchSampler(self.vocabulary, 1)
        self.register_buffer("history", torch.zeros(context, dtype=torch.int64))

    def encode(self, source: Tensor) -> None:
        for cache, rows in self._cross_rows(source, None):
            cache.copy_(rows)

    def decode(self, control: Tensor) -> Tensor:
        given, position = control[:, layout.TOKEN], control[0, layout.POSITION]
        token = torch.where(given == SAMPLED, self.sampler.tokens, given)
        history = self.history.copy_(torch.where(torch.arange(self.history.shape[0]) == position, token, self.history))
        logits = self.rules(self.logits(token, position), history, position, control[0, layout.REPLY_START])
        return self.sampler(logits[None], control[:, :SETTINGS_WORDS])

    def logits(self, token: Tensor, position: Tensor) -> Tensor:
        context, room = self.layers[0].key_cache.shape[2], self.cross[0].key_cache.shape[2]
        seen: Any = position
        if self.counts_in_python:
            seen = position.item()
            torch._check(seen >= 0)
            torch._check(seen < context)
        own: list[Any] = [CacheLayer(memory, context, position[None], seen, None) for memory in self.layers]
        cross: list[Any] = [CacheLayer(memory, room, position[None], 1, None) for memory in self.cross]
        cache = cache_utils.EncoderDecoderCache(cache_utils.Cache(own), cache_utils.Cache(cross))
        arguments = {
            # The model finds its keys and values in the cache, so it takes only a shape from this.
            "encoder_outputs": self._encoded_class(last_hidden_state=torch.zeros(1, room, self._width)),
            "attention_mask": self._source_mask(room),
            "decoder_input_ids": token[None],
            "decoder_attention_mask": torch.ones((1, context), dtype=torch.int64),
            "cache" if "cache" in self._accepted else "past_key_values": cache,
        }
        return self.model(**arguments, use_cache=True).logits[0, -1]

    def _source_room(self, encoded_length: int, context: int) -> int:
        return encoded_length

    def _source_mask(self, length: int) -> Tensor | None:
        return None

    def _cross_rows(self, source: Tensor, mask: Tensor | None) -> list[tuple[Tensor, Tensor]]:
        """Each buffer of the cross-attention cache, with what it is to hold.

        Only the decoder's code can make these, so it reads a token. The compiler drops the rest of that work.
        """
        encoded = self.model.get_encoder()(source, attention_mask=mask)
        layers = _filled(_cache_in(self._first_call(encoded, mask)).cross_attention_cache)
        pairs = []
        for memory, layer in zip(self.cross, layers, strict=True):
            pairs += [(memory.key_cache, layer.keys), (memory.value_cache, layer.values)]
        return pairs

    def _first_call(self, encoded: Any, mask: Tensor | None) -> Any:
        token = torch.zeros((1, 1), dtype=torch.int64)
        return self.model(encoder_outputs=encoded, attention_mask=mask, decoder_input_ids=token, use_cache=True)


class TextStep(Seq2SeqStep):
    """For a source of up to `context` tokens."""

    source_length: Tensor

    def __init__(self, model: Any, context: int, rules: torch.nn.Module) -> None:
        super().__init__(model, torch.zeros((1, 2), dtype=torch.int64), context, rules)
        self.register_buffer("source_length", torch.zeros((), dtype=torch.int64))

    def encode(self, source: Tensor, length: Tensor) -> None:  # type: ignore[override]
        self.source_length.copy_(length)
        for cache, rows in self._cross_rows(source, self._source_mask(source.shape[1])):
            cache.index_copy_(2, torch.arange(source.shape[1]), rows)

    def _source_room(self, encoded_length: int, context: int) -> int:
        return context

    def _source_mask(self, length: int) -> Tensor:
        return (torch.arange(length) < self.source_length).long()[None]


def _cache_in(result: Any) -> Any:
    return next((item for item in result.values() if isinstance(item, cache_utils.EncoderDecoderCache)), None)


def _filled(cache: Any) -> list[Any]:
    """Transformers may make a layer for each of the encoder's, although the decoder has fewer."""
    return [layer for layer in cache.layers if layer.keys is not None]
