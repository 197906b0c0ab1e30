"""Transcribes a recording of any length, by moving the model's window along it."""

from __future__ import annotations

import os
import threading
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

from vk_llm import console, store
from vk_llm.entries import Entry
from vk_llm.file_source import FileSource
from vk_llm.recipe import recipe_of
from vk_llm.sampling import Sampling

import vkcore
from vk_transcribe.audio import Recording
from vk_transcribe.decoder import WindowDecoder
from vk_transcribe.spectrogram import Spectrogram
from vk_transcribe.timestamps import split
from vk_transcribe.transcript import Segment, Transcript
from vkcore import VkcoreError

# These are Whisper's usual thresholds. A window has no speech if the model thinks so, and doubts its own text too.
_NO_SPEECH, _DOUBTFUL_LOGPROB = 0.6, -1.0
# Text that compresses more than this is stuck in a loop, and is drawn again at the next temperature.
_LOOPING_RATIO, _TEMPERATURES = 2.4, (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)

Progress = Callable[[Transcript, float], None]


class Transcriber:
    """`model` and the options mean what they do on the command line. Threads take turns."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        quantize: str = "none",
        precision: str | None = None,
        device: int | str | None = None,
    ) -> None:
        recipe = recipe_of(os.fspath(model), quantize, None, False, precision, False, None)
        if isinstance(recipe.source, FileSource):
            raise VkcoreError(f"{model} is a single file. Give the folder or the hub name of a Whisper model.")
        recipe = replace(recipe, builder="vk_transcribe.building")

        def load(entry: Entry) -> WindowDecoder:
            with console.progress("Loading") as advance:
                return WindowDecoder(vkcore.load(entry.path, device, progress=advance))

        entry = store.find_or_build(recipe, device)
        self._decoder, self._codec = store.load_with(load, recipe, entry, device), entry.codec
        self._sound, self._tokens = self._decoder.description.sound, self._decoder.description.tokens
        self._lock = threading.Lock()

    def transcribe(
        self,
        audio: str | os.PathLike[str] | BinaryIO | Recording,
        *,
        language: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
        progress: Progress | None = None,
    ) -> Transcript:
        """`audio` is a path or an open binary file.

        A recording that fits one window is one segment, unless `timestamps` is set. After each window, `progress` is
        given the transcript so far and the seconds that are done.
        """
        self._check(language, translate)
        if not (isinstance(audio, str | os.PathLike | Recording) or hasattr(audio, "read")):
            raise VkcoreError(f"audio must be a path or an open binary file, not {type(audio).__name__}.")
        with audio if isinstance(audio, Recording) else Recording(audio) as recording:
            spectrogram = Spectrogram(recording.samples(self._sound.rate), self._sound)
        transcript, start = Transcript(language, spectrogram.seconds), 0
        is_timed = timestamps or spectrogram.frames > self._sound.window
        while start < spectrogram.frames:
            with self._lock:
                tokens = self._read_window(spectrogram, start, transcript, translate, is_timed)
            spans, settled = split(tokens, self._tokens.first_timestamp, self._sound.tick, self._sound.window)
            for span in spans:
                if (text := self._text(span.tokens)).strip():
                    times = (self._seconds(start + frame, spectrogram) for frame in (span.start, span.end))
                    transcript.segments.append(Segment(next(times), next(times), text))
            start += settled
            if progress:
                progress(transcript, self._seconds(start, spectrogram))
        return transcript

    def close(self) -> None:
        self._decoder.model.close()

    def __enter__(self) -> Transcriber:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, language: str | None, translate: bool) -> None:
        if not self._tokens.languages and (translate or language not in (None, "en")):
            raise VkcoreError("This model knows only English. Choose a multilingual one, such as openai/whisper-small.")
        if self._tokens.languages and language not in (None, *self._tokens.languages):
            codes = ", ".join(sorted(self._tokens.languages))
            raise VkcoreError(f"The model knows no language {language!r}. Give one of these codes: {codes}.")

    def _read_window(
        self, spectrogram: Spectrogram, start: int, transcript: Transcript, translate: bool, is_timed: bool
    ) -> list[int]:
        """The window's tokens, or none if nobody speaks. The first speech sets the transcript's language."""
        if spectrogram.is_silent(start):  # The model would make up a word or two.
            return []
        tokens, heard = self._tokens, self._decoder.hear(spectrogram.window(start))
        language, opening = transcript.language or heard.language, [tokens.start]
        if tokens.languages:
            opening += [tokens.languages[language], tokens.tasks["translate" if translate else "transcribe"]]
        opening += [] if is_timed else [tokens.no_timestamps]
        for temperature in _TEMPERATURES:
            reply = self._decoder.write(opening, Sampling(temperature, seed=start))
            if heard.no_speech > _NO_SPEECH and reply.mean_logprob < _DOUBTFUL_LOGPROB:
                return []
            text = self._text(reply.tokens).encode()
            if len(text) <= _LOOPING_RATIO * len(zlib.compress(text)):
                break
        transcript.language = language
        return reply.tokens

    def _text(self, tokens: list[int]) -> str:
        return "".join(self._codec.stream(token for token in tokens if token < self._tokens.end))

    def _seconds(self, frame: int, spectrogram: Spectrogram) -> float:
        return min(frame * self._sound.hop / self._sound.rate, spectrogram.seconds)
