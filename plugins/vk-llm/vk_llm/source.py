"""Where a model's files are: a local folder, or a snapshot in the Hugging Face cache."""

from __future__ import annotations

import glob
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vk_llm import hub
from vkcore import VkcoreError

Stamp = tuple[str, int, int, int]
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.spm", "*.codes", "merges.txt", "vocab.txt")
_TEMPLATES = "additional_chat_templates/*.jinja"
_CODE = "*.py"
# Each kind of weights, with its index of shards. Transformers loads the first kind that a model has.
_WEIGHTS = {"model*.safetensors": "model.safetensors.index.json", "pytorch_model*.bin": "pytorch_model.bin.index.json"}


@dataclass(frozen=True)
class Source:
    name: str  # on the hub, or a folder's absolute path
    is_local: bool

    @staticmethod
    def of(model: str) -> Source:
        path = os.path.expanduser(model)
        if os.path.isdir(path):
            return Source(os.path.realpath(path), is_local=True)
        if os.path.exists(path) or not hub.NAME.fullmatch(model):
            raise VkcoreError(
                f"{model!r} is neither a folder nor a hub name, nor a file in a known format. "
                "Give a model's folder, OWNER/NAME, or FILE.gguf."
            )
        return Source(model, is_local=False)

    def on_disk(self) -> Path | None:
        """Finds the folder without the network."""
        return Path(self.name) if self.is_local else hub.snapshot_on_disk(self.name)

    def fetch_description(self, with_code: bool) -> Path:
        """Downloads everything but the weights, and returns the model's folder."""
        return Path(self.name) if self.is_local else hub.download(self.name, [*_SMALL_FILES, *[_CODE] * with_code])

    def fetch_weights(self, folder: Path) -> None:
        for pattern, index in () if self.is_local else _WEIGHTS.items():
            if named := _named_weights(folder, index):
                hub.download(self.name, list(map(glob.escape, named)), folder.name, in_subfolders=True)
                return
            if any(hub.download(self.name, [pattern], folder.name).glob(pattern)):
                return

    def fingerprint(self, folder: Path, with_code: bool) -> list[Stamp]:
        return fingerprint(folder, with_code)


def fingerprint(folder: Path, with_code: bool) -> list[Stamp]:
    """Changes whenever a file that loading the model reads does."""
    patterns = (*_SMALL_FILES, _TEMPLATES, "*.safetensors", "*.bin", f"**/{_CODE}" if with_code else _CODE)
    names = {str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)}
    return stamps(folder, names | _named_weights(folder))


def stamps(folder: Path, names: set[str]) -> list[Stamp]:
    """They change whenever one of these files does, since no program can set a file's ctime back."""
    stats = {name: (folder / name).stat() for name in names if os.path.exists(folder / name)}
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())


def _named_weights(folder: Path, indexes: str = "*.index.json") -> set[str]:
    """The weight files that config.json or an index names. They may have any name, and lie in any subfolder."""
    chosen = _field(folder / "config.json", "transformers_weights")
    names = {chosen} if isinstance(chosen, str) else set()
    for index in [*folder.glob(indexes), *(folder / name for name in names if name.endswith(".index.json"))]:
        if isinstance(shards := _field(index, "weight_map"), dict):
            names.update(map(str, shards.values()))
    return names


def _field(path: Path, name: str) -> Any:
    """A field of a JSON file, or None. If the file is broken, loading the model will say so."""
    try:
        return json.loads(path.read_bytes())[name]
    except (OSError, ValueError, LookupError, TypeError):
        return None
