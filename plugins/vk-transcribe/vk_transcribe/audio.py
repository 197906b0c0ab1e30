"""Reads the sound of any file that FFmpeg knows, as one channel at a given rate."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, groupby
from typing import Any, BinaryIO

import av
import numpy as np
from vk_llm import console

from vkcore import VkcoreError

# FFmpeg gets an open file and may open nothing else. It would otherwise follow a playlist to other files and hosts.
_OPTIONS = {"protocol_whitelist": "none"}
_CURE = "Give a recording, such as a WAV, FLAC, MP3 or M4A file."


class Recording(ExitStack):
    """An open file that has sound. It is a context manager, and does not close a file that it was given open."""

    def __init__(self, audio: str | os.PathLike[str] | BinaryIO) -> None:
        super().__init__()
        self._name = os.fspath(audio) if isinstance(audio, str | os.PathLike) else "The input"
        with ExitStack() as opened:
            try:
                file: Any = opened.enter_context(open(audio, "rb")) if isinstance(audio, str | os.PathLike) else audio
            except OSError as error:
                raise VkcoreError(f"Cannot open {self._name}: {error.strerror}. {_CURE}") from error
            if hasattr(file, "peek") and not file.peek(1):
                raise VkcoreError(f"{self._name} is empty. {_CURE}")
            try:
                self._container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace")
            except (av.FFmpegError, OSError, ValueError) as error:
                raise VkcoreError(f"{self._name} is damaged, or is in no known format of audio. {_CURE}") from error
            opened.enter_context(self._container)
            if not self._container.streams.audio:
                raise VkcoreError(f"{self._name} has no audio track. {_CURE}")
            self.push(opened.pop_all())

    def samples(self, rate: int) -> Iterator[np.ndarray]:
        """The first audio track in pieces, as the mean of its channels, in float32."""
        try:
            # Files that were joined can change their format midway, and a resampler takes only one.
            for _, frames in groupby(self._frames(), lambda it: (it.format.name, it.layout.name, it.sample_rate)):
                resampler = av.AudioResampler("flt", rate=rate)
                for frame in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
                    yield np.nan_to_num(frame.to_ndarray(), posinf=0, neginf=0).reshape(frame.samples, -1).mean(1)
        except (av.FFmpegError, OSError) as error:
            raise VkcoreError(f"Cannot read the audio of {self._name}: {error.strerror}. {_CURE}") from error

    def _frames(self) -> Iterator[Any]:
        damaged = whole = 0
        for packet in self._container.demux(self._container.streams.audio[0]):
            try:
                frames = packet.decode()
            except av.FFmpegError:
                damaged += 1
                continue
            whole += len(frames)
            yield from frames
        if damaged and not whole:
            raise VkcoreError(f"{self._name} has audio that is damaged, or in an unknown codec. {_CURE}")
        if damaged:
            console.note(f"{self._name} is damaged. Packets of audio left out: {damaged}.")
