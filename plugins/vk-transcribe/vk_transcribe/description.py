"""What must be known of a speech model to run it. Its program carries this in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

_KEY = "vk-transcribe"


@dataclass(frozen=True)
class Sound:
    """How sound becomes a spectrogram."""

    rate: int  # samples a second
    fft: int  # samples in a frame
    hop: int  # samples from one frame to the next
    window: int  # frames that the encoder reads at once
    tick: int  # frames from one timestamp to the next
    filters: list[list[float]]  # [frequencies, mels]


@dataclass(frozen=True)
class Tokens:
    start: int
    end: int  # Tokens below this are text.
    no_timestamps: int
    languages: dict[str, int]  # by code; empty if the model knows only English
    tasks: dict[str, int]

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        """It stands for the start of the window, and each token after it for one tick later."""
        return self.no_timestamps + 1


@dataclass(frozen=True)
class Description:
    sound: Sound
    tokens: Tokens

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Description:
        fields = json.loads(metadata[_KEY])
        return Description(Sound(**fields["sound"]), Tokens(**fields["tokens"]))
