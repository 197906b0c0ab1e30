"""How the next token is chosen."""

import secrets
import struct
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from vkcore import VkcoreError

SETTINGS_SIZE = 4
MAX_TOP_K = 2**31 - 1
NOT_FINITE = "the model's logits hold NaN or infinity; if it runs in fp16 it may have overflowed, so try fp32"
_ENCODED = struct.Struct("<f4xqf4xQ")
_MAX_TEMPERATURE = 1e6
_MAX_ADJUSTMENT = 1e6  # of a bias or a penalty, so that a logit stays finite
_WORD = 2**64 - 1


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 picks the likeliest token. Otherwise `top_k`, `top_p` and `min_p` filter, as in Transformers.

    The order is the bias, the penalties, the temperature, and those three filters. The defaults change nothing.
    The random draw depends only on `seed` and the token's position.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    _: KW_ONLY
    # Drops the tokens whose chance is less than this share of the likeliest one's.
    min_p: float = 0.0
    # Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the reply.
    repetition_penalty: float = 1.0
    # Taken from a token's logit once for each time that the token is in the reply.
    frequency_penalty: float = 0.0
    # Taken from the logit of each token that is in the reply.
    presence_penalty: float = 0.0
    # Added to the logits, by token id.
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not 0 <= self.temperature <= _MAX_TEMPERATURE:
            raise VkcoreError(f"The temperature must be from 0 (greedy) to a million, not {self.temperature}.")
        if not isinstance(self.top_k, int) or self.top_k < 0:
            raise VkcoreError(f"top-k must be a positive integer, or 0 for no limit, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise VkcoreError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if not isinstance(self.seed, int) or not 0 <= self.seed <= _WORD:
            raise VkcoreError(f"The seed must be an integer from 0 to 2**64 - 1, not {self.seed}.")
        _check_range("min-p", self.min_p, 0, 1)
        _check_range("The repetition penalty", self.repetition_penalty, 1 / _MAX_ADJUSTMENT, _MAX_ADJUSTMENT)
        _check_range("The frequency penalty", self.frequency_penalty, -_MAX_ADJUSTMENT, _MAX_ADJUSTMENT)
        _check_range("The presence penalty", self.presence_penalty, -_MAX_ADJUSTMENT, _MAX_ADJUSTMENT)
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    def __repr__(self) -> str:
        """Leaves out the keyword fields that have their defaults."""
        values = ((item, getattr(self, item.name)) for item in fields(self))
        shown = (f"{item.name}={x!r}" for item, x in values if not item.kw_only or x != getattr(GREEDY, item.name))
        return f"Sampling({', '.join(shown)})"

    @property
    def has_penalty(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    def encode(self, position: int) -> bytes:
        """The sampling op's settings for the token at `position`: SETTINGS_SIZE words of 64 bits."""
        noise = split_mix(split_mix(self.seed) + position)
        return _ENCODED.pack(self.temperature, min(self.top_k, MAX_TOP_K), self.top_p, noise)


def decode(settings: bytes) -> tuple[float, int, float, int]:
    """Unpacks what `Sampling.encode` packed: the temperature, top-k, top-p and the seed of the noise."""
    return _ENCODED.unpack(settings)


def split_mix(word: int) -> int:
    """The SplitMix64 generator's step."""
    word = (word + 0x9E3779B97F4A7C15) & _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= value <= high:
        raise VkcoreError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")


def _checked_bias(bias: Mapping[int, float]) -> dict[int, float]:
    """A copy, so that the caller's later changes do not reach a running request."""
    if not isinstance(bias, Mapping):
        raise VkcoreError(f"The logit bias must be a dict from token ids to numbers, not a {type(bias).__name__}.")
    for token, amount in bias.items():
        if not isinstance(token, Integral) or token < 0:
            raise VkcoreError(f"A key of the logit bias must be a token id, an integer from 0, not {token!r}.")
        _check_range(f"The logit bias of token {token}", amount, -_MAX_ADJUSTMENT, _MAX_ADJUSTMENT)
    return {int(token): float(amount) for token, amount in bias.items()}


def sampling_of(*, seed: int | None = None, **settings: Any) -> Sampling:
    """As `Sampling`, but with a random seed unless one is given."""
    if unknown := sorted(settings.keys() - {item.name for item in fields(Sampling)}):
        raise VkcoreError(f"There is no option {unknown[0]}.")
    return Sampling(seed=secrets.randbits(64) if seed is None else seed, **settings)


GREEDY = Sampling()
