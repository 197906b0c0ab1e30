"""What a recurrent state has read. Unlike a KV cache, it can only go on from its last token, or start over."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

from vkcore import VkcoreError


class History:
    def __init__(self) -> None:
        self.tokens: list[int] = []  # the latest prompt, with all before it and all that was generated after it
        self.length = 0  # how many of them the state has read; 0 also while that is in doubt

    def check(self, position: int) -> None:
        if position > len(self.tokens):
            raise VkcoreError(
                f"The prompt cannot go at position {position}, since the model has read only {len(self.tokens)} "
                "tokens. Give a position of at most that."
            )

    def resume_at(self, prompt: list[int], position: int) -> int:
        """Where the model must start to read, for `prompt` to follow the first `position` tokens."""
        self.check(position)
        text = self.tokens[:position] + prompt
        # The last token must be read now, as its logits are wanted. Position 0 trusts nothing: it may follow a reset.
        goes_on = position > 0 and self.length < len(text) and text[: self.length] == self.tokens[: self.length]
        return self.length if goes_on else 0


_histories: WeakKeyDictionary[Any, History] = WeakKeyDictionary()


def history_of(model: Any) -> History:
    """The state belongs to the loaded model, so all decoders over one model share its history."""
    return _histories.setdefault(model, History())
