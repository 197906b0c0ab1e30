"""What a program from `compile_engine` holds and takes. The program carries its Layout in its metadata.

A step takes three arrays:
- `rows`, int64 [ROW_FIELDS, batch, rows]: each row's token and position, and its page and offset in the cache.
- `control`, int64 [batch, CONTROL_WORDS]: the sampler's settings, and then the words named below.
- `tables`, int32 [batch, width]: each sequence's pages. A program whose cache is not paged has no such argument.

A chunk is padded on the left with copies of its first row. They store the same values in the same place.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from vk_llm.slot_sampling import SETTINGS_WORDS

PAGE_SIZE = 32
TOKENS, POSITIONS, PAGES, OFFSETS = range(ROW_FIELDS := 4)
SAMPLED = -1  # As a token, this stands for the one that was last drawn for the sequence's slot.
# The sequence's slot, the slots that its state is read from and written to, and the length of its text.
SLOT, SOURCE, TARGET, TEXT_LENGTH = range(SETTINGS_WORDS, CONTROL_WORDS := SETTINGS_WORDS + 4)
SLOT_COUNT, PAGE_COUNT, STATE_COUNT = "slots", "pages", "states"  # the names that `vkcore.load` takes in `sizes`
SAMPLER = "sampler."  # the start of the names of the sampler's buffers
_KEY = "vk-llm engine"


@dataclass(frozen=True)
class Layout:
    vocabulary: int
    page_size: int = 0  # 0 if the cache is not paged, and so holds one sequence
    page_bytes: int = 0  # of a page in all layers
    state_bytes: int = 0  # of a sequence's convolution and recurrent state, if the cache is paged

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Layout:
        return Layout(**json.loads(metadata[_KEY]))
