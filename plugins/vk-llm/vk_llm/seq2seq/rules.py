"""What a model's generation config says about the tokens of a reply, as a module that runs on the GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from vk_llm.seq2seq.layout import Description
from vkcore import VkcoreError

# This is added to the logit of a token that may not come. It is finite, so that a JSON schema can overrule it.
BANNED = -1e9
# The settings that would change Transformers' text and are not applied, with the values at which they do nothing.
_IGNORED = {
    "num_beams": 1,
    "do_sample": False,
    "repetition_penalty": 1.0,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1.0,
}


def banning(tokens: Iterable[int], vocabulary: int) -> Tensor:
    """What to add to the logits."""
    bias = torch.zeros(vocabulary)
    bias[[token for token in tokens if 0 <= token < vocabulary]] = BANNED
    return bias


def describe(settings: Any, padding: int | None) -> Description:
    """`settings` is a generation config."""
    start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if not isinstance(start, int):
        raise VkcoreError("The model names no token to start from. Set decoder_start_token_id in its config.json.")
    values = {name: getattr(settings, name, None) for name in _IGNORED}
    ignored = [f"{name}={value}" for name, value in values.items() if value not in (None, _IGNORED[name])]
    if any(len(word) > 1 for word in settings.bad_words_ids or ()):
        ignored.append("bad_words_ids of several tokens")
    forced = settings.forced_bos_token_id
    return Description([start] if forced is None else [start, forced], padding or 0, ignored)


class Rules(torch.nn.Module):
    """Applies suppressed tokens, a least length, and the ban on repeated n-grams, as `Seq2SeqStep` calls it."""

    def __init__(self, settings: Any) -> None:
        super().__init__()
        ends = settings.eos_token_id
        self._ends = [] if ends is None else ends if isinstance(ends, list) else [ends]
        words = [word[0] for word in settings.bad_words_ids or () if len(word) == 1 and word[0] not in self._ends]
        self._never, self._not_first = [*words, *(settings.suppress_tokens or ())], settings.begin_suppress_tokens
        # These count the decoder's tokens, of which Transformers takes the first as given.
        self._least = 1 + settings.min_new_tokens if settings.min_new_tokens else settings.min_length or 0
        self._ngram = settings.no_repeat_ngram_size or 0

    def forward(self, logits: Tensor, history: Tensor, position: Tensor, reply_start: Tensor) -> Tensor:
        size, length = logits.shape[0], position + 1
        if self._never:
            logits = logits + banning(self._never, size)
        if self._not_first:
            logits = logits + banning(self._not_first, size) * (length == reply_start)
        if self._least > 1:
            logits = logits + banning(self._ends, size) * (length < self._least)
        if self._ngram:
            logits = logits + self._repeats(history, position, size)
        return logits

    def _repeats(self, history: Tensor, position: Tensor, size: int) -> Tensor:
        """Bans each token that came after the same n - 1 tokens as the next one does."""
        places = torch.arange(history.shape[0])
        is_repeat = (places >= self._ngram - 1) & (places <= position)
        for back in range(1, self._ngram):
            newest = history[(position + 1 - back).clamp(min=0)[None]]
            is_repeat = is_repeat & (history[(places - back).clamp(min=0)] == newest)
        # The other places all go to a spare entry at the end.
        return torch.zeros(size + 1).scatter(0, torch.where(is_repeat, history, size), BANNED)[:size]
