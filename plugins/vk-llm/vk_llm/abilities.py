"""What a program from `compile_decoder` can take. The program carries this in its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from vk_llm.errors import failing_as

CONTEXT_SIZE = "context"  # the name under which `vkcore.load` takes the context, in `sizes`
ANY_DISTANCE = -1
_KEY = "vk-llm"


@dataclass(frozen=True)
class Abilities:
    chunk: int  # the most tokens in one call
    pads: bool  # whether a chunk may be padded, as `inputs.step_inputs` does it
    min_context: int
    max_context: int  # if this is above `min_context`, the context is chosen when the program is loaded
    rewind: int = ANY_DISTANCE  # how many tokens it can go back from the furthest that it has read
    overwritten: tuple[str, ...] = ()  # the buffers that keep it from going back further: states and rings
    # Unless this is 0, the program takes the text's length, and its cache depends on that for any longer text.
    steady_length: int = 0
    switches_once: bool = False  # whether all that matters is that the text is longer than that, and not by how much

    def as_metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(asdict(self))}

    @staticmethod
    def read(metadata: Mapping[str, str]) -> Abilities | None:
        """Returns None for a program from a version of vk-llm that recorded nothing."""
        if _KEY not in metadata:
            return None
        with failing_as("The program's description of its decoder is damaged", "Compile the model again."):
            defaults = {"rewind": ANY_DISTANCE, "overwritten": [], "steady_length": 0, "switches_once": False}
            stored: dict[str, Any] = defaults | json.loads(metadata[_KEY])
            sizes = {field.name: stored[field.name] for field in fields(Abilities)}
            names = sizes.pop("overwritten")
            if not all(isinstance(value, int) for value in sizes.values()) or stored["chunk"] < 1:
                raise ValueError("its sizes are not positive integers")
            if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
                raise ValueError("its buffers are not a list of names")
            return Abilities(**sizes, overwritten=tuple(names))
