"""What the user asked to run."""

from dataclasses import dataclass

from vk_llm.source import Source

MAX_CONTEXT = 1 << 24


@dataclass(frozen=True)
class Recipe:
    source: Source
    quantize: str
    context: int | None  # None asks for the default
    trust_remote_code: bool
