"""What a model has read, for models whose cache cannot always be reused from any position."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from vk_llm.abilities import ANY_DISTANCE, Abilities
from vkcore import VkcoreError

# A snapshot lies this many tokens before a prompt's end, as a chat template may render those differently next time.
MARGIN = 16


class Snapshot(NamedTuple):
    """The buffers that later tokens overwrite, as they were after `length` tokens."""

    length: int
    furthest: int
    buffers: dict[str, np.ndarray]


class History:
    def __init__(self, rewind: int, steady_length: int = 0, switches_once: bool = False) -> None:
        self.rewind, self.steady_length, self.switches_once = rewind, steady_length, switches_once  # as in Abilities
        self.tokens: list[int] = []  # the latest prompt, with all before it and all that was generated after it
        self.length = 0  # how many of them the model has read; 0 also while that is in doubt
        self.furthest = 0  # the greatest length that has left its mark on the buffers
        self.snapshot: Snapshot | None = None  # of a beginning of `tokens`
        self.goes_back = False  # whether a prompt has ever gone back too far, so that snapshots may pay

    def check(self, position: int) -> None:
        if position > len(self.tokens):
            raise VkcoreError(
                f"The prompt cannot go at position {position}, since the model has read only {len(self.tokens)} "
                "tokens. Give a position of at most that."
            )

    def resume_at(self, prompt: list[int], position: int) -> int:
        """Where the model must start to read, for `prompt` to follow the first `position` tokens."""
        self.check(position)
        if position == 0:  # This trusts nothing, since it may follow a reset.
            return 0
        was_long, is_long = (0 < self.steady_length < length for length in (self.furthest, position + len(prompt)))
        if was_long != is_long or (is_long and not self.switches_once):  # The cached keys have other rotary rates.
            return 0
        # The prompt's last token must be read now, as its logits are wanted.
        shared, most = min(position, self.length), min(self.length, position + len(prompt) - 1)
        while shared < most and self.tokens[shared] == prompt[shared - position]:
            shared += 1
        if shared >= self.furthest - self.rewind:
            return shared
        return self.snapshot.length if self.snapshot and self.snapshot.length <= shared else 0

    def begin(self, prompt: list[int], position: int) -> tuple[int, dict[str, np.ndarray]]:
        """Takes on a prompt. Returns where the model must start to read, and the buffers to restore before that."""
        start = self.resume_at(prompt, position)
        restored: dict[str, np.ndarray] = {}
        is_too_far = start < self.furthest - self.rewind
        self.goes_back |= is_too_far and position > 0
        self.length = 0
        if self.snapshot and self.snapshot.length > start:
            self.snapshot = None
        if start == 0:
            self.furthest = 0
        elif is_too_far and self.snapshot:
            _, self.furthest, restored = self.snapshot
        self.tokens = self.tokens[:position] + prompt
        return start, restored

    def add(self, token: int, is_read: bool) -> None:
        """Call this once the model has read all before a token that it generated. A queued step may read that too."""
        self.tokens.append(token)
        length = len(self.tokens) - (not is_read)
        self.furthest = max(self.furthest, length)
        self.length = length

    def until_switch(self) -> int:
        """How many tokens can follow the prompt before the text must be read again at other rates, or 0 for any."""
        return max(self.steady_length + 1 - len(self.tokens), 0) if self.switches_once else 0

    def next_snapshot(self, start: int, worth: int) -> int:
        """Where to take a snapshot while reading the prompt from `start`, or 0 if it would not save `worth` tokens."""
        length = len(self.tokens) - MARGIN
        saved = length - (self.snapshot.length if self.snapshot else 0)
        return length if self.goes_back and not self.steady_length and length > start and saved >= worth else 0


_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def history_of(model: Any, abilities: Abilities | None) -> History | None:
    """Returns None if the model needs none. All decoders over one loaded model share its history."""
    if abilities is None or (abilities.rewind == ANY_DISTANCE and not abilities.steady_length):
        return None
    rewind = abilities.max_context if abilities.rewind == ANY_DISTANCE else abilities.rewind
    return _histories.setdefault(model, History(rewind, abilities.steady_length, abilities.switches_once))
