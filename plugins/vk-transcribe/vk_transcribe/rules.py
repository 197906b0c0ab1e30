"""Which tokens may come next in a transcript, as a module that runs on the GPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vk_llm.seq2seq.rules import BANNED, Rules

from vk_transcribe.description import Tokens


class SpeechRules(torch.nn.Module):
    """The bans of a generation config, and the order of timestamps. `Seq2SeqStep` says how it is called.

    A reply is a series of segments, each a timestamp, some text and a later timestamp, unless the token ahead of it
    asks for none. Logits ahead of the reply are left as they are, since they tell the language.
    """

    def __init__(self, settings: Any, tokens: Tokens) -> None:
        super().__init__()
        self.bans, self._tokens = Rules(settings), tokens
        self._latest_start = getattr(settings, "max_initial_timestamp_index", None)

    def forward(self, logits: Tensor, history: Tensor, position: Tensor, reply_start: Tensor) -> Tensor:
        first, size, drawn = self._tokens.first_timestamp, logits.shape[0], position + 1 - reply_start
        places = torch.stack([position, position - 1, reply_start - 1]).clamp(0, history.shape[0] - 1)
        last, second_last, opener = history[places].unbind()
        is_timed = (drawn >= 0) & (opener != self._tokens.no_timestamps)
        has_opened = (last >= first) & ((drawn < 2) | (second_last >= first))
        has_closed = (last >= first) & ~has_opened
        # Timestamps have the highest ids and never go back. A segment may start where the last one ended.
        newest = torch.where(torch.arange(history.shape[0]) <= position, history, 0).amax()
        earliest = torch.where(has_opened, size, torch.where(has_closed, newest, newest + 1))
        latest = size if self._latest_start is None else torch.where(drawn == 0, first + self._latest_start, size)
        lowest = torch.where(drawn == 0, first, torch.where(has_closed, self._tokens.end, 0))

        ids = torch.arange(size)
        is_untimely = (ids >= first) & ((ids < earliest) | (ids > latest))
        is_banned = is_timed & ((ids < lowest) | (ids == self._tokens.no_timestamps) | is_untimely)
        logits = torch.where(drawn >= 0, self.bans(logits, history, position, reply_start), logits)
        logits = torch.where(is_banned, BANNED, logits)
        # Chance is spread over many neighbouring timestamps, so together they compete with the likeliest word.
        is_due = is_timed & (logits[first:].logsumexp(0) > logits[:first].amax())
        return torch.where(is_due & (ids < first), BANNED, logits)
