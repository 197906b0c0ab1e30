"""Where a model's files are: a local folder, or a snapshot in the Hugging Face cache."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from vk_llm.errors import failing_as
from vkcore import VkcoreError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
_CODE = "*.py"
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # the first kind that a model has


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
        """Without the network, and without the hub's client, whose import would delay the first token."""
        if self.is_local:
            return Path(self.name)
        from huggingface_hub.constants import HF_HUB_CACHE

        repository = Path(HF_HUB_CACHE, "models--" + self.name.replace("/", "--"))
        try:
            return repository / "snapshots" / (repository / "refs" / "main").read_text(errors="replace").strip()
        except OSError:
            return None

    def fetch_description(self, with_code: bool) -> Path:
        """The folder, with all but the weights in it."""
        return Path(self.name) if self.is_local else self._download([*_SMALL_FILES, *[_CODE] * with_code])

    def fetch_weights(self, folder: Path) -> None:
        for pattern in () if self.is_local else _WEIGHTS:
            if any(self._download([pattern], revision=folder.name).glob(pattern)):
                return

    def _download(self, patterns: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        with failing_as(f"Cannot download {self.name}", "Check the name, the network and the free disk space."):
            try:
                return Path(
                    snapshot_download(self.name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*")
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


def fingerprint(folder: Path) -> list[tuple[str, int, int, int]]:
    """Changes whenever a model's file does: no program can set a file's ctime back."""
    patterns = (*_SMALL_FILES, _CODE, "*.safetensors", "*.bin")
    stats = {path.name: path.stat() for pattern in patterns for path in folder.glob(pattern) if path.exists()}
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items())
