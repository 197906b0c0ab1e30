"""Turns a reply's tokens into text as they come."""

import codecs
import re
from collections.abc import Collection, Sequence
from typing import Protocol

from vk_llm.spelling import Spelling
from vk_llm.tidy_spaces import TidySpaces

_LONGEST_CHARACTER = 4  # bytes, in UTF-8


class Spelled(Protocol):
    """The part of a `Codec` that a reply needs."""

    @property
    def spelling(self) -> Spelling: ...


class ReplyText:
    """The text of one reply. A token costs the same however long the prompt and the reply are.

    `after` holds the tokens that the reply continues, if any. The text ends before the first of the `stop` strings
    to be completed. Special tokens are left out, except those in `keeps_special`.
    """

    def __init__(
        self,
        codec: Spelled,
        *,
        after: Sequence[int] = (),
        stop: Sequence[str] = (),
        keeps_special: Collection[int] = (),
        tidies_spaces: bool = False,
    ) -> None:
        self._tidy = TidySpaces() if tidies_spaces else None
        self.is_stopped = False
        self._spelling = spelling = codec.spelling
        self._skipped = spelling.special.difference(keeps_special) if keeps_special else spelling.special
        self._stops = [text for text in stop if text]
        self._stop_starts = re.compile("|".join({re.escape(text[0]) for text in self._stops}))
        self._held = ""  # may turn out to begin a stop string
        self._is_opening = all(token in self._skipped for token in reversed(after))
        last = b"".join(spelling[token] for token in after[-_LONGEST_CHARACTER:])
        self._unfinished = last[codecs.utf_8_decode(last, "replace", False)[1] :]  # the first bytes of a character

    def add(self, token: int) -> str:
        """The new text that is safe to show: whole characters that are no part of a stop string."""
        if self.is_stopped or token in self._skipped:
            return ""
        if self._is_opening:
            self._is_opening, data = False, self._spelling.opening(token)
        else:
            data = self._unfinished + self._spelling[token]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        text = self._tidy.add(text) if self._tidy else text
        return self._before_stop(self._held + text) if self._stops else text

    def finish(self) -> str:
        """The text that was held back. A character that was cut off is dropped."""
        last = self._tidy.finish() if self._tidy and not self.is_stopped else ""
        last = self._before_stop(self._held + last) if last and self._stops else last
        held, self._held = self._held, ""
        return last + held

    def _before_stop(self, text: str) -> str:
        if not self._stop_starts.search(text):
            return text
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)[1]]
        for start in self._stop_starts.finditer(text):
            rest = text[start.start() :]
            if any(stop.startswith(rest) for stop in self._stops):
                self._held = rest
                return text[: start.start()]
        self._held = ""
        return text
