"""A transcript, and the formats in which it is written."""

from __future__ import annotations

import html
import json
import re
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Segment:
    start: float  # seconds
    end: float
    text: str  # as the model wrote it, so with a space in front if the language has spaces


@dataclass
class Transcript:
    language: str | None  # a code such as "en"; None if none was given and nobody speaks
    duration: float  # seconds
    segments: list[Segment] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def srt(self) -> str:
        return "".join(map(srt_cue, self.segments, range(1, len(self.segments) + 1)))

    def vtt(self) -> str:
        return VTT_HEADER + "".join(map(vtt_cue, self.segments))

    def json(self) -> str:
        return json.dumps({"text": self.text, **asdict(self)}, ensure_ascii=False, indent=2) + "\n"


VTT_HEADER = "WEBVTT\n\n"


def line_of(segment: Segment) -> str:
    """The text on one line, since a blank line would end a subtitle."""
    return " ".join(segment.text.split())


def srt_cue(segment: Segment, number: int) -> str:
    # SubRip has no escapes, and players take a line with its arrow for the times of the next subtitle.
    return f"{number}\n{_times(segment, ',')}\n{re.sub('--+>', '->', line_of(segment))}\n\n"


def vtt_cue(segment: Segment) -> str:
    return f"{_times(segment, '.')}\n{html.escape(line_of(segment), quote=False)}\n\n"


def _times(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
