"""How the next token is chosen."""

import struct
from dataclasses import dataclass

from vkcore import VkcoreError

SETTINGS_SIZE = 4
NOT_FINITE = "the model's logits hold NaN or infinity; if it runs in fp16 it may have overflowed, so try fp32"
_ENCODED = struct.Struct("<f4xqf4xQ")
_MAX_TEMPERATURE = 1e6
_WORD = 2**64 - 1


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 picks the likeliest token. Otherwise `top_k` and then `top_p` filter, as in Transformers.

    A `top_k` of 0 and a `top_p` of 1 filter nothing. The random draw depends only on `seed` and the token's position.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= _MAX_TEMPERATURE:
            raise VkcoreError(f"The temperature must be from 0 (greedy) to a million, not {self.temperature}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise VkcoreError(f"top-k must be a positive integer, or 0 for no limit, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise VkcoreError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not isinstance(self.seed, int) or not 0 <= self.seed <= _WORD:
            raise VkcoreError(f"The seed must be an integer from 0 to 2**64 - 1, not {self.seed}.")

    def encode(self, position: int) -> bytes:
        """The sampling op's settings for the token at `position`: SETTINGS_SIZE words of 64 bits."""
        noise = _scramble(_scramble(self.seed) + position)
        return _ENCODED.pack(self.temperature, min(self.top_k, 2**31 - 1), self.top_p, noise)


def decode(settings: bytes) -> tuple[float, int, float, int]:
    """Unpacks what `Sampling.encode` packed: the temperature, top-k, top-p and the seed of the noise."""
    return _ENCODED.unpack(settings)


def _scramble(word: int) -> int:
    """The SplitMix64 generator's step."""
    word = (word + 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


GREEDY = Sampling()
