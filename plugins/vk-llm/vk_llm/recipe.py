"""What the user asked to run."""

from dataclasses import dataclass
from pathlib import Path

from vk_llm.file_source import FileSource
from vk_llm.source import Source

MAX_CONTEXT = 1 << 24


@dataclass(frozen=True)
class Recipe:
    source: Source | FileSource
    quantize: str
    context: int | None  # None asks for the default
    trust_remote_code: bool
    precision: str | None = None  # None asks for fp16 if the weights are quantized, and otherwise for fp32
    calibrate: bool = False
    lora: Path | None = None  # an adapter's folder, as an absolute path
