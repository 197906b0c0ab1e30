"""Calls a program from `compile_speech`, one window of a spectrogram at a time."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from vk_llm.abilities import Abilities
from vk_llm.engine.layout import SAMPLED, SAMPLER, Layout
from vk_llm.sampling import GREEDY, NOT_FINITE, Sampling
from vk_llm.seq2seq.runner import control_of
from vk_llm.slot_sampling import MASKS, NO_TOKEN, mask_words, read_logprobs, settings_row

import vkcore
from vk_transcribe.description import Description
from vkcore import VkcoreError


class Impression(NamedTuple):
    language: str
    no_speech: float  # the chance that nobody speaks, or 0 if that is not the likeliest case


class Reply(NamedTuple):
    tokens: list[int]  # without the end token
    mean_logprob: float


class WindowDecoder:
    def __init__(self, model: vkcore.Model) -> None:
        abilities, self.description = Abilities.read(model.metadata), Description.read(model.metadata)
        assert abilities
        self.model, self._context, self._tokens = model, abilities.max_context, self.description.tokens
        self._encode, self._decode = model.methods["encode"], model.methods["decode"]
        self._codes = {token: code for code, token in self._tokens.languages.items()}
        is_language = np.zeros(32 * mask_words(Layout.read(model.metadata).vocabulary), bool)
        is_language[list(self._codes)] = True
        model.write_buffer(SAMPLER + MASKS, np.packbits(is_language, bitorder="little").view(np.int32)[None])

    def hear(self, window: np.ndarray) -> Impression:
        """Runs the encoder, whose keys and values stay on the GPU for `write`."""
        self._encode.submit(window)
        settings = settings_row(GREEDY, 0, logprobs=1, is_masked=bool(self._codes))
        row = _result(self._decode.submit(control_of(settings, self._tokens.start, 0, self._context)))
        likeliest, logprob = read_logprobs(row, 1).top[0]
        no_speech = math.exp(logprob) if likeliest == self._tokens.no_speech else 0.0
        return Impression(self._codes.get(int(row[0]), "en"), no_speech)

    def write(self, opening: list[int], sampling: Sampling = GREEDY, max_tokens: int | None = None) -> Reply:
        """What follows `opening` for the window last heard."""
        settings, start = settings_row(sampling, 0, logprobs=0, is_masked=False), len(opening)
        most = min(max_tokens or self._context, self._context - start)
        for position, token in enumerate(opening[:-1]):
            self._decode.submit(control_of(settings, token, position, start, draws=False))
        steps = deque([self._decode.submit(control_of(settings, opening[-1], start - 1, start))])
        tokens: list[int] = []
        total = 0.0
        while steps:
            # The next step finds its token on the GPU, so it is queued before this one's result is read.
            if len(tokens) + 1 < most:
                steps.append(self._decode.submit(control_of(settings, SAMPLED, start + len(tokens), start)))
            row = _result(steps.popleft())
            total += float(row[1].view(np.float32))
            if row[0] == self._tokens.end:
                break
            tokens.append(int(row[0]))
        return Reply(tokens, total / (len(tokens) + 1))


def _result(step: Any) -> np.ndarray:
    row = step.result()[0]
    if row[0] == NO_TOKEN:
        raise VkcoreError(f"Cannot choose a token: {NOT_FINITE}.")
    return row
