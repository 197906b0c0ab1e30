"""Turns a step's chunks into the arrays that `layout` describes."""

from __future__ import annotations

import numpy as np

from vk_llm.engine import layout
from vk_llm.engine.sequence import Chunk, Sequence
from vk_llm.slot_sampling import IGNORED


class StepInputs:
    """Keeps what stays the same from step to step, with a row for each slot and a last one for padding."""

    def __init__(self, slots: int, page_size: int, width: int) -> None:
        self._page_size = page_size
        self._control = np.zeros((slots + 1, layout.CONTROL_WORDS), np.int64)
        self._control[:-1, layout.SLOT] = np.arange(slots)
        self._tables = np.zeros((slots + 1, width), np.int32)
        self._known_pages = [0] * slots

    def start(self, slot: int, settings: np.ndarray) -> None:
        """A sequence takes over a slot."""
        self._control[slot, : len(settings)] = settings
        self._tables[slot], self._known_pages[slot] = 0, 0

    def of(self, chunks: list[Chunk], batch: int, rows: int, width: int) -> tuple[np.ndarray, ...]:
        """The chunks are padded to `batch` sequences of `rows` rows, and their tables are cut to `width` pages."""
        slots, words, firsts, size = [], [], [], self._page_size
        for sequence, start, end, samples in chunks:
            slot, pages, tokens = sequence.slot, sequence.pages, sequence.tokens
            if (known := self._known_pages[slot]) < len(pages):
                self._tables[slot, known : len(pages)], self._known_pages[slot] = pages[known:], len(pages)
            slots.append(slot)
            words.append((end if samples else IGNORED, sequence.source, sequence.target, sequence.length))
            token = tokens[start] if start < len(tokens) else layout.SAMPLED
            firsts.append((token, start, pages[start // size], start % size) if size else (token, start, 0, 0))
        padding = batch - len(chunks)
        slots += [-1] * padding
        control, tables = self._control[slots], self._tables[slots, :width]
        changing = np.array(words + [(IGNORED, 0, 0, 0)] * padding)
        control[:, 0], control[:, layout.SOURCE :] = changing[:, 0], changing[:, 1:]
        fields = np.array(firsts + [(0, 0, 0, 0)] * padding, np.int64).T[:, :, None]
        if rows > 1:
            fields = fields.repeat(rows, 2)
            for at, (sequence, start, end, _) in enumerate(chunks):
                own, positions = fields[:, at, rows - (end - start) :], np.arange(start, end)
                own[layout.TOKENS], own[layout.POSITIONS] = sequence.tokens[start:end], positions
                if size:
                    own[layout.PAGES], own[layout.OFFSETS] = tables[at, positions // size], positions % size
        return (fields, control, tables) if size else (fields, control)


def whole_text(tokens: list[int], page_size: int, width: int, batch: int = 1) -> tuple[np.ndarray, ...]:
    """The arguments of a step that reads `tokens` from position 0 into the first pages, and draws nothing."""
    sequence = Sequence(tokens, 0, slot=0, pages=list(range(-(-len(tokens) // page_size))) if page_size else [])
    return StepInputs(1, page_size, width).of([Chunk(sequence, 0, len(tokens), False)], batch, len(tokens), width)
