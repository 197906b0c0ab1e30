"""What a program from `compile_seq2seq` takes. The program carries its Description in its metadata.

`encode` reads the source and fills the cross-attention cache. It takes token ids [1, length], padded on the right, and
how many of them count; or, for a source of fixed size such as sound, one array.

`decode` reads one token and draws the next. It takes int64 [1, CONTROL_WORDS]: the sampler's settings, and then the
words named below. It gives a row of the sampler's results.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from vk_llm.slot_sampling import SETTINGS_WORDS

# The token to read or `SAMPLED`, its position, and the position of the reply's first token.
TOKEN, POSITION, REPLY_START = range(SETTINGS_WORDS, CONTROL_WORDS := SETTINGS_WORDS + 3)
_KEY = "vk-llm encoder-decoder"


@dataclass(frozen=True)
class Description:
    opening: list[int]  # the tokens that the decoder reads ahead of each reply
    padding: int = 0  # the token that fills up a source
    ignored: list[str] = field(default_factory=list)  # the settings of the generation config that are not applied

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Description | None:
        """Returns None for a model that has no encoder."""
        return Description(**json.loads(metadata[_KEY])) if _KEY in metadata else None
