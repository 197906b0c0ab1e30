"""What the user asked to run."""

from dataclasses import dataclass

from vk_llm.source import Source


@dataclass(frozen=True)
class Recipe:
    source: Source
    quantize: str
    context: int | None  # None asks for the default
    trust_remote_code: bool
