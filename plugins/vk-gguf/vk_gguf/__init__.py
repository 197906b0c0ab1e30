"""Reads language models from GGUF files: `load_model` and `load_codec`, and the format behind `vkcore generate`."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vk_llm.text import Codec

__all__ = ["load_codec", "load_model"]

# A model in vk-llm's cache starts without torch or `gguf`, and it imports this package. So these import when they run.


def load_model(path: str | os.PathLike[str]) -> Any:
    """The Transformers model in a GGUF file, for `compile_decoder`. Quantized weights stay packed.

    For a split model, give any of its files. 16-bit matrices stay 16-bit, so call `float()` before running it eagerly.
    """
    from vk_gguf.model import GgufModel

    model = GgufModel(Path(path))
    for note in model.notes:
        warnings.warn(note, stacklevel=2)
    return model.load()


def load_codec(path: str | os.PathLike[str]) -> Codec:
    """The tokenizer, the chat template and the tokens that end a reply."""
    from vk_gguf.header import read_header
    from vk_gguf.tokenizer import codec_of

    return codec_of(read_header(Path(path)).metadata)
