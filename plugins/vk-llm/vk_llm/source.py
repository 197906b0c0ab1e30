"""Where a model's files are: a local folder, or a snapshot in the Hugging Face cache."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vk_llm.errors import failing_as
from vkcore import VkcoreError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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
        if os.path.exists(path) or not _HUB_NAME.fullmatch(model):
            raise VkcoreError(f"{model!r} is neither a folder nor a hub name. Give a model's folder, or OWNER/NAME.")
        return Source(model, is_local=False)

    def folder_on_disk(self) -> Path | None:
        """Finds the folder without the network, and without importing the hub's client, which is slow to import."""
        if self.is_local:
            return Path(self.name)
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        try:
            return repository / "snapshots" / (repository / "refs" / "main").read_text(errors="replace").strip()
        except OSError:
            return None

    def fetch_description(self, with_code: bool) -> Path:
        """Downloads everything but the weights, and returns the model's folder."""
        return Path(self.name) if self.is_local else self._download([*_SMALL_FILES, *[_CODE] * with_code])

    def fetch_weights(self, folder: Path) -> None:
        for pattern, index in () if self.is_local else _WEIGHTS.items():
            if named := _named_weights(folder, index):
                self._download(list(map(glob.escape, named)), folder.name, in_subfolders=True)
                return
            if any(self._download([pattern], folder.name).glob(pattern)):
                return

    def _download(self, patterns: list[str], revision: str | None = None, in_subfolders: bool = False) -> Path:
        from huggingface_hub import errors, snapshot_download

        with failing_as(f"Cannot download {self.name}", "Check the name, the network and the free disk space."):
            try:
                skipped = None if in_subfolders else "*/*"
                return Path(
                    snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns=skipped)
                )
            except errors.GatedRepoError as error:
                raise VkcoreError(f"{self.name} is gated. Accept its terms, then run `hf auth login`.") from error
            except errors.RepositoryNotFoundError as error:
                raise VkcoreError(
                    f"There is no folder or hub model named {self.name}. "
                    "Check the name; for a private model, run `hf auth login`."
                ) from error
            except errors.LocalEntryNotFoundError as error:
                status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
                cause = f"the hub answered with status {status}" if status else "the hub cannot be reached"
                raise VkcoreError(
                    f"Cannot download {self.name}: {cause}. Check the name and the network, or give a local folder."
                ) from error


def fingerprint(folder: Path, with_code: bool) -> list[tuple[str, int, int, int]]:
    """Changes whenever a file that loading the model reads does, since no program can set a file's ctime back."""
    patterns = (*_SMALL_FILES, _TEMPLATES, "*.safetensors", "*.bin", f"**/{_CODE}" if with_code else _CODE)
    names = {str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)}
    stats = {name: (folder / name).stat() for name in names | _named_weights(folder) if os.path.exists(folder / name)}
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
