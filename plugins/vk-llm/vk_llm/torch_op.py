"""The sampling ops in PyTorch. They are the reference for the shaders, and they run when the plugin is disabled."""

import math

import numpy as np
import torch
from torch import Tensor

from vk_llm.sampling import NOT_FINITE, decode, split_mix
from vk_llm.slot_sampling import MAX_COUNT, MAX_LOGPROBS, NO_TOKEN, RESULT_WORDS, RowSettings, Uses


@torch.library.custom_op("vk_llm::sample", mutates_args=())
def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """The next token, from a vector of logits and the words of `Sampling.encode`."""
    temperature, top_k, top_p, noise = decode(settings.numpy().tobytes())
    if not logits.max().isfinite():
        raise ValueError(NOT_FINITE)
    return _draw(logits, temperature, top_k, top_p, 0.0, noise)


@sample.register_fake
def _(logits: Tensor, settings: Tensor) -> Tensor:
    return settings.new_empty(())


@torch.library.custom_op("vk_llm::sample_batch", mutates_args=())
def sample_batch(
    logits: Tensor, settings: Tensor, tokens: Tensor, counts: Tensor, biases: Tensor, masks: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The results of `BatchSampler`, and the next values of its four buffers."""
    tokens, counts = tokens.clone(), counts.clone()
    results = torch.zeros(len(logits), RESULT_WORDS, dtype=torch.int32)
    results[:, 0::2] = NO_TOKEN
    for raw, words, result in zip(logits.float(), settings.numpy(), results, strict=True):
        row = RowSettings.of(words)
        if row.position < 0 or not 0 <= row.slot < len(tokens):
            continue
        adjusted = _adjusted(raw, row, counts[row.slot], biases[row.slot], masks[row.slot])
        if not (raw.max().isfinite() and adjusted.max().isfinite()):
            tokens[row.slot] = 0
            continue
        noise = split_mix(row.mixed_seed + row.position)
        token = _draw(adjusted, row.temperature, row.top_k, row.top_p, row.min_p, noise)
        result[0] = tokens[row.slot] = token
        if row.uses & Uses.COUNTS and counts[row.slot, token] & MAX_COUNT != MAX_COUNT:
            counts[row.slot, token] += 1
        if row.uses & Uses.LOGPROBS:
            top = raw.argsort(descending=True, stable=True)[: min(row.top_logprobs, MAX_LOGPROBS)]
            listed = torch.cat([token[None], top[raw[top].isfinite()]])
            result[0::2][: len(listed)] = listed
            result[1::2][: len(listed)] = raw.double().log_softmax(0)[listed].float().view(torch.int32)
    return results, tokens, counts, biases.clone(), masks.clone()


@sample_batch.register_fake
def _(
    logits: Tensor, settings: Tensor, tokens: Tensor, counts: Tensor, biases: Tensor, masks: Tensor
) -> tuple[Tensor, ...]:
    results = logits.new_empty((logits.shape[0], RESULT_WORDS), dtype=torch.int32)
    return results, *map(torch.empty_like, (tokens, counts, biases, masks))


def _adjusted(logits: Tensor, row: RowSettings, counts: Tensor, biases: Tensor, mask: Tensor) -> Tensor:
    size = len(logits)
    if row.uses & Uses.BIASES:
        logits = logits + biases[:size]
    if row.uses & Uses.COUNTS:
        repeated = torch.where(logits < 0, logits * row.repetition_penalty, logits / row.repetition_penalty)
        in_reply = (counts[:size] & MAX_COUNT).float()
        logits = torch.where(counts[:size] != 0, repeated, logits)
        logits = logits - (in_reply * row.frequency_penalty + in_reply.clamp(max=1) * row.presence_penalty)
    if row.uses & Uses.MASK:
        tokens = torch.arange(size)
        logits = logits.masked_fill(mask[tokens // 32] >> tokens % 32 & 1 == 0, -torch.inf)
    return logits


def _draw(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, noise: int) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        chances = (ranked.double() / temperature).softmax(0)
        ranked = ranked[: max(int((chances.cumsum(0) - chances < top_p).sum()), 1)]
    if min_p > 0:
        ranked = ranked[ranked >= ranked[0] + temperature * math.log(min_p)]
    scores = logits + temperature * torch.from_numpy(_gumbel(len(logits), noise))
    return scores.masked_fill(logits < ranked[-1], -torch.inf).argmax()


def _gumbel(count: int, noise: int) -> np.ndarray:
    bits = _scramble(_scramble(np.arange(count, dtype=np.uint32) ^ np.uint32(noise % 2**32)) + np.uint32(noise >> 32))
    chance = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return -np.log(-np.log1p(-chance))


def _scramble(bits: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
