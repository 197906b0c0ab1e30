"""One text that the engine works on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, and then the reply as far as the host knows it
    limit: int  # the length at which the reply ends
    awaited: int = 0  # tokens that steps in the device's queue will add
    computed: int = 0  # how many tokens the model has read, once those steps are done
    cached: int | None = None  # how many of the prompt's tokens were reused, or None until it first runs
    slot: int = -1  # its place among the running sequences
    is_new: bool = False  # True from when it gets a slot until that slot has been set up for it
    pages: list[int] = field(default_factory=list)
    prefixes: list[int] = field(default_factory=list)  # the page table's names for its beginnings, one for each page
    # Where its next step reads and writes its convolution and recurrent state.
    source: int = 0
    target: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens) + self.awaited


class Chunk(NamedTuple):
    """A sequence's share of a step."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # whether it reaches the sequence's end, so that the step draws the next token
