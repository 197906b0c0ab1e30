"""The host's side of `BatchSampler`: a request's settings, what its slot must hold, and how to read its results."""

import struct
from collections.abc import Sequence
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from vk_llm.sampling import MAX_TOP_K, Sampling, split_mix
from vkcore import VkcoreError

IGNORED = -1  # as a row's position, it leaves the row out
NO_TOKEN = -1
MAX_LOGPROBS = 20
# A result is the token, its logprob, and then pairs of a token and its logprob. A logprob is the bits of a float32.
RESULT_WORDS = 2 + 2 * MAX_LOGPROBS

# The names of the buffers.
COUNTS, BIASES, MASKS = "counts", "biases", "masks"
# An entry of `counts` has 16 bits: whether the token is in the prompt, and below that how often it is in the reply.
IN_PROMPT, MAX_COUNT = 0x8000, 0x7FFF

_ENCODED = struct.Struct("<qqQfIfffffII4x")
SETTINGS_WORDS = _ENCODED.size // 8


class Uses(IntFlag):
    COUNTS = 1
    BIASES = 2
    MASK = 4
    LOGPROBS = 8


class RowSettings(NamedTuple):
    """The fields of a row of settings, in the order that sample_batch.comp reads them."""

    position: int
    slot: int
    mixed_seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    uses: int
    top_logprobs: int

    @staticmethod
    def of(row: np.ndarray) -> "RowSettings":
        return RowSettings(*_ENCODED.unpack(row.tobytes()))


class Logprobs(NamedTuple):
    chosen: float
    top: list[tuple[int, float]]  # tokens and their logprobs, the likeliest first


def settings_row(sampling: Sampling, slot: int, *, logprobs: int | None, is_masked: bool) -> np.ndarray:
    """A request's settings. Word 0 starts as IGNORED: set it at each step to the position of the token to draw.

    `logprobs` is how many of the likeliest tokens to report beside the chosen one, or None for no logprobs at all.
    """
    if logprobs is not None and not (isinstance(logprobs, int) and 0 <= logprobs <= MAX_LOGPROBS):
        raise VkcoreError(f"The number of top logprobs must be an integer from 0 to {MAX_LOGPROBS}, not {logprobs!r}.")
    uses = Uses.COUNTS * sampling.has_penalty | Uses.BIASES * bool(sampling.logit_bias)
    uses |= Uses.MASK * bool(is_masked) | Uses.LOGPROBS * (logprobs is not None)
    fields = RowSettings(
        position=IGNORED,
        slot=slot,
        mixed_seed=split_mix(sampling.seed),
        temperature=sampling.temperature,
        top_k=min(sampling.top_k, MAX_TOP_K),
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        uses=uses,
        top_logprobs=logprobs or 0,
    )
    return np.frombuffer(bytearray(_ENCODED.pack(*fields)), np.int64)


def slot_contents(
    sampling: Sampling, vocabulary: int, prompt: Sequence[int], reply: Sequence[int]
) -> dict[str, np.ndarray]:
    """The rows to write into a slot when a sequence starts or resumes in it, by the name of their buffer."""
    contents: dict[str, np.ndarray] = {}
    width = padded_width(vocabulary)
    if sampling.has_penalty:
        counts = np.zeros(width, np.uint16)
        tokens, times = np.unique(_token_ids(reply, vocabulary, "The reply"), return_counts=True)
        counts[tokens] = np.minimum(times, MAX_COUNT)
        counts[_token_ids(prompt, vocabulary, "The prompt")] |= IN_PROMPT
        contents[COUNTS] = counts.view(np.int16)
    if sampling.logit_bias:
        biased = _token_ids(list(sampling.logit_bias), vocabulary, "The logit bias")
        contents[BIASES] = np.zeros(width, np.float32)
        contents[BIASES][biased] = list(sampling.logit_bias.values())
    return contents


def read_logprobs(result_row: np.ndarray, count: int) -> Logprobs:
    """`top` is shorter than `count` if fewer tokens than that have any chance."""
    tokens, logprobs = result_row[0::2].tolist(), result_row[1::2].view(np.float32).tolist()
    pairs = zip(tokens[1 : count + 1], logprobs[1 : count + 1], strict=True)
    return Logprobs(logprobs[0], [pair for pair in pairs if pair[0] != NO_TOKEN])


def padded_width(vocabulary: int) -> int:
    """The length of a slot's counts and biases, which the shader loads four at a time."""
    return -(-vocabulary // 4) * 4


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def _token_ids(tokens: Sequence[int], vocabulary: int, owner: str) -> np.ndarray:
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        stray = next(token for token in tokens if not 0 <= token < vocabulary)
        raise VkcoreError(f"{owner} has the token {stray}, but the model's tokens are 0 to {vocabulary - 1}.")
    return np.asarray(tokens, np.int64)
