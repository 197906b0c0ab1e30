"""The page table: which pages of the KV cache are in use, and which beginnings of texts they hold."""

from __future__ import annotations

from collections import OrderedDict
from itertools import count

from vk_llm.engine.sequence import Sequence

SCRATCH = 0  # Padding writes to this page, and the unused part of a sequence's table points to it.
_Key = tuple[int, tuple[int, ...]]  # the name of all that comes before a page, and the page's own tokens


class PageTable:
    """A full page is never written again, so sequences that begin alike share it.

    A full page that nobody uses stays available until its room is needed. The least recently used goes first.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.capacity, self.page_size = pages - 1, page_size
        self._users = [0] * pages
        self._unused = OrderedDict.fromkeys(range(SCRATCH + 1, pages))
        self._by_key: dict[_Key, tuple[int, int]] = {}  # a page, and the name of the text up to its end
        self._keys: dict[int, _Key] = {}
        self._names = count(1)

    @property
    def free(self) -> int:
        return len(self._unused)

    def find(self, tokens: list[int]) -> list[tuple[int, int]]:
        """The pages that hold a beginning of `tokens`, each with the name of the text up to its end.

        They never hold the last token, which must be computed for the sake of its logits.
        """
        found: list[tuple[int, int]] = []
        for index in range((len(tokens) - 1) // self.page_size):
            if not (entry := self._by_key.get(self._key(tokens, index, found[-1][1] if found else 0))):
                break
            found.append(entry)
        return found

    def start(self, sequence: Sequence, shared: list[tuple[int, int]], spare: int) -> bool:
        """Gives a sequence the pages from `find` and new ones for its other tokens, if that leaves `spare` free."""
        wanted = -(-sequence.length // self.page_size) - sum(self._users[page] > 0 for page, _ in shared)
        if wanted + spare > self.free:
            return False
        for page, name in shared:
            self._unused.pop(page, None)
            self._users[page] += 1
            sequence.pages.append(page)
            sequence.prefixes.append(name)
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        """Gives a sequence room for all of its tokens. Returns False if the pages run out."""
        while len(sequence.pages) * self.page_size < sequence.length:
            if not self._unused:
                return False
            page, _ = self._unused.popitem(last=False)
            if key := self._keys.pop(page, None):
                del self._by_key[key]
            self._users[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Lets others share the pages that a sequence has filled. Steps run in order, so queued ones count."""
        prefixes = sequence.prefixes
        for index in range(len(prefixes), min(sequence.computed, len(sequence.tokens)) // self.page_size):
            key = self._key(sequence.tokens, index, prefixes[-1] if prefixes else 0)
            if key not in self._by_key:
                self._by_key[key] = sequence.pages[index], next(self._names)
                self._keys[sequence.pages[index]] = key
            prefixes.append(self._by_key[key][1])

    def release(self, sequence: Sequence) -> None:
        self.publish(sequence)
        for page in reversed(sequence.pages):  # A text's later pages are dropped first, as they need the earlier ones.
            self._users[page] -= 1
            if not self._users[page]:
                self._unused[page] = None
                self._unused.move_to_end(page, last=page in self._keys)
        sequence.pages, sequence.prefixes = [], []

    def forget(self) -> None:
        self._by_key.clear()
        self._keys.clear()

    def _key(self, tokens: list[int], index: int, before: int) -> _Key:
        return before, tuple(tokens[index * self.page_size : (index + 1) * self.page_size])
