"""What a model has read, for models that cannot go back to any position: those with recurrent state or with rings."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from vkcore import VkcoreError


class History:
    def __init__(self, rewind: int) -> None:
        self.rewind = rewind  # as in Abilities
        self.tokens: list[int] = []  # the latest prompt, with all before it and all that was generated after it
        self.length = 0  # how many of them the model has read; 0 also while that is in doubt
        self.furthest = 0  # the greatest length since the model last started over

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
        shared = min(position, self.length)
        # The prompt's last token must be read now, as its logits are wanted.
        while (
            shared < min(self.length, position + len(prompt) - 1) and self.tokens[shared] == prompt[shared - position]
        ):
            shared += 1
        return shared if shared >= self.furthest - self.rewind else 0

    def begin(self, prompt: list[int], position: int, start: int) -> None:
        """Call this before the model reads from `start`."""
        self.length = 0
        self.tokens, self.furthest = self.tokens[:position] + prompt, self.furthest if start else 0

    def add(self, token: int, is_read: bool) -> None:
        """Call this once the model has read all before a token that it generated. A queued step may read that too."""
        self.tokens.append(token)
        length = len(self.tokens) - (not is_read)
        self.furthest = max(self.furthest, length)
        self.length = length


_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def history_of(model: Any, rewind: int) -> History:
    """The state belongs to the loaded model, so all decoders over one model share its history."""
    return _histories.setdefault(model, History(rewind))
