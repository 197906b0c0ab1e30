"""The log-mel spectrogram that a Whisper model reads. It needs no torch, and never holds all of the sound."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vk_transcribe.description import Sound

# Levels are the base-10 logarithms of powers. A sine wave at full scale has about 2.
_LEAST_POWER = 1e-10
_RANGE = 8  # levels further below the recording's peak are raised to that
_SILENCE = -6  # about 80 dB below full scale, and above the dither of 16-bit audio


class Spectrogram:
    """`pieces` hold one channel at the model's rate."""

    def __init__(self, pieces: Iterable[np.ndarray], sound: Sound) -> None:
        self._sound, self._filters = sound, np.array(sound.filters, np.float32)
        self._taper = np.hanning(sound.fft + 1)[:-1].astype(np.float32)
        window, margin = sound.window * sound.hop, sound.fft // 2
        levels, held, samples = bytearray(), np.zeros(0, np.float32), 0
        for index, block in enumerate(_blocks(pieces, window)):
            samples += len(block)
            if index == 0:  # A recording shorter than a window is filled up with silence.
                block = np.pad(np.pad(block, (0, max(window - len(block), 0))), (margin, 0), "reflect")
            held = self._add_levels(np.concatenate([held, block]), levels)
        self._add_levels(np.pad(held, (0, margin), "reflect"), levels)
        self.seconds, self.frames = samples / sound.rate, samples // sound.hop
        self._levels = np.frombuffer(levels, np.float32).reshape(-1, self._filters.shape[1])
        self._levels = self._levels[: max(self.frames, sound.window)]
        self._floor = self._levels.max() - _RANGE

    def window(self, start: int) -> np.ndarray:
        """The model's input from this frame on, [1, mels, frames], with zeros beyond the end."""
        levels = self._levels[start : start + self._sound.window]
        result = np.zeros((1, levels.shape[1], self._sound.window), np.float32)
        result[0, :, : len(levels)] = (np.maximum(levels, self._floor).T + 4) / 4
        return result

    def is_silent(self, start: int) -> bool:
        return bool(self._levels[start : start + self._sound.window].max() < _SILENCE)

    def _add_levels(self, samples: np.ndarray, levels: bytearray) -> np.ndarray:
        """Appends every whole frame, and returns the samples from which the next one starts."""
        if len(samples) < self._sound.fft:
            return samples
        frames = sliding_window_view(samples, self._sound.fft)[:: self._sound.hop]
        powers = np.square(np.abs(np.fft.rfft(frames * self._taper)), dtype=np.float32)
        levels += np.log10(np.maximum(powers @ self._filters, _LEAST_POWER)).tobytes()
        return samples[len(frames) * self._sound.hop :]


def _blocks(pieces: Iterable[np.ndarray], least: int) -> Iterator[np.ndarray]:
    """Joins pieces into blocks of at least `least` samples, and a last one that is shorter and may be empty."""
    waiting, count = [], 0
    for piece in pieces:
        waiting.append(piece)
        if (count := count + len(piece)) >= least:
            yield np.concatenate(waiting)
            waiting, count = [], 0
    yield np.concatenate([*waiting, np.zeros(0, np.float32)])
