"""The sampling op in PyTorch. It is the reference for the shader, and it runs when the plugin is disabled."""

import numpy as np
import torch

from vk_llm.sampling import NOT_FINITE, decode


@torch.library.custom_op("vk_llm::sample", mutates_args=())
def sample(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    """The next token, from a vector of logits and the words of `Sampling.encode`."""
    temperature, top_k, top_p, noise = decode(settings.numpy().tobytes())
    if not logits.max().isfinite():
        raise ValueError(NOT_FINITE)
    if temperature == 0:
        return logits.argmax()
    ranked = logits.sort(descending=True).values
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    if top_p < 1:
        chances = (ranked.double() / temperature).softmax(0)
        ranked = ranked[chances.cumsum(0) - chances < top_p]
    scores = logits + temperature * torch.from_numpy(_gumbel(len(logits), noise))
    return scores.masked_fill(logits < ranked[-1], -torch.inf).argmax()


@sample.register_fake
def _(logits: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    return settings.new_empty(())


def _gumbel(count: int, noise: int) -> np.ndarray:
    bits = _scramble(_scramble(np.arange(count, dtype=np.uint32) ^ np.uint32(noise % 2**32)) + np.uint32(noise >> 32))
    chance = np.minimum((bits + 0.5) / 2**32, 1 - 2**-24)
    return -np.log(-np.log1p(-chance))


def _scramble(bits: np.ndarray) -> np.ndarray:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
