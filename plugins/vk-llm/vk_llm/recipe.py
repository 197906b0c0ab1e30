"""What the user asked to run."""

import os
from dataclasses import dataclass
from pathlib import Path

from vk_llm.file_source import FileSource, source_of
from vk_llm.source import Source
from vkcore import VkcoreError

MAX_CONTEXT = 1 << 24
MAX_PARALLEL = 256
MAX_TOKENS = 512  # of a reply, by default


@dataclass(frozen=True)
class Recipe:
    source: Source | FileSource
    quantize: str
    context: int | None  # None asks for the default
    trust_remote_code: bool
    precision: str | None = None  # None asks for fp16 if the weights are quantized, and otherwise for fp32
    calibrate: bool = False
    lora: Path | None = None  # an adapter's folder, as an absolute path
    parallel: int = 1  # how many sequences are to run at once
    # For a plugin that compiles another kind of model: a module with `read_config` and `build`, as `building` has.
    builder: str = ""


def recipe_of(
    model: str,
    quantize: str,
    context: int | None,
    trust_remote_code: bool,
    precision: str | None,
    calibrate: bool,
    lora: str | os.PathLike[str] | None,
    parallel: int = 1,
) -> Recipe:
    if quantize not in ("int4", "int8", "none", None):
        raise VkcoreError(f"quantize must be int4, int8 or none, not {quantize!r}.")
    if precision not in ("fp16", "fp32", None):
        raise VkcoreError(f"precision must be fp16 or fp32, not {precision!r}.")
    for name, count, most in (
        ("context", 1 if context is None else context, MAX_CONTEXT),
        ("parallel", parallel, MAX_PARALLEL),
    ):
        if not (isinstance(count, int) and 1 <= count <= most):
            raise VkcoreError(f"{name} must be an integer from 1 to {most:,}, not {count!r}.")
    quantize, precision = str(quantize or "none"), precision and str(precision)
    if calibrate and quantize == "none":
        raise VkcoreError("--calibrate tunes quantization, and there is none. Add --quantize int4.")
    adapter = Path(os.path.realpath(os.path.expanduser(lora))) if lora else None
    if adapter and not adapter.is_dir():
        raise VkcoreError(f"{lora} is not a folder. Give --lora the folder that holds adapter_config.json.")
    return Recipe(source_of(model), quantize, context, trust_remote_code, precision, calibrate, adapter, parallel)
