"""GGUF as a `vk_llm.formats.ModelFormat`.

vk-llm imports this module to look for a model in its cache, so whatever is slow to import is imported on use.
"""

from __future__ import annotations

from pathlib import Path

from vk_llm.formats import StoredModel

from vk_gguf.file_names import choose, claims, parts_of

__all__ = ["check_start", "choose", "claims", "parts_of", "read"]


def check_start(start: bytes, name: str) -> None:
    from vk_gguf.architectures import architecture_of
    from vk_gguf.header import leading_metadata

    metadata = leading_metadata(start, name)
    if "general.architecture" in metadata:
        architecture_of(metadata)


def read(path: Path) -> StoredModel:
    from vk_gguf.model import GgufModel

    return GgufModel(path)
