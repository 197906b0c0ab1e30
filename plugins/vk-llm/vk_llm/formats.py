"""File formats that hold a whole model, such as GGUF. Plugins add them through the entry points `vk_llm.formats`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from vk_llm.errors import failing_as

if TYPE_CHECKING:
    from vk_llm.text import Codec

__all__ = ["ModelFormat", "StoredModel"]
GROUP = "vk_llm.formats"


class StoredModel(Protocol):
    """A model whose files have been checked, and whose weights have not been read."""

    config: Any  # of Transformers
    is_quantized: bool
    precision: str  # the default, under which the weights take no more memory than in the file
    notes: list[str]  # for the user

    def codec(self) -> Codec: ...

    def load(self, progress: Callable[[int, int], None]) -> Any:
        """The Transformers model. `progress` takes (done, total)."""


class ModelFormat(Protocol):
    """What an entry point gives. A cached model needs the first three methods, so they must not import torch."""

    def claims(self, path: Path) -> bool:
        """Whether the file is meant to be in this format, even if it is damaged or missing."""

    def parts_of(self, path: Path) -> list[Path]:
        """Every file that reading this one reads."""

    def choose(self, names: Sequence[str], tag: str, repository: str) -> list[str]:
        """The files of a hub repository that OWNER/NAME:TAG means, or none if it has no model in this format."""

    def check_start(self, start: bytes, name: str) -> None:
        """Raises a VkcoreError if a file's first bytes show that it is not worth downloading."""

    def read(self, path: Path) -> StoredModel: ...


def installed() -> dict[str, ModelFormat]:
    import importlib_metadata  # `vkcore --help` imports this module

    found = {}
    for entry in importlib_metadata.entry_points(group=GROUP):
        with failing_as(f"Cannot import the plugin that reads {entry.name} files", "Install it again."):
            found[entry.name] = entry.load()
    return dict(sorted(found.items()))


def format_of(path: Path) -> ModelFormat | None:
    return next((format for format in installed().values() if format.claims(path)), None)
