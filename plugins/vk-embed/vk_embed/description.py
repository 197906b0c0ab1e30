"""What a compiled embedding model takes and gives. The program carries this in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

MAX_ROWS = 256  # of a batch
_KEY = "vk-embed"


@dataclass(frozen=True)
class Description:
    dimensions: int
    vocabulary: int
    padding: int  # the token
    prompt: str  # the model's default one, which goes ahead of every text
    truncation_side: str

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> Self:
        return cls(**json.loads(metadata[_KEY]))
