"""Where a model in a format such as GGUF is: in a local file, or in the files that OWNER/NAME:TAG picks on the hub."""

from __future__ import annotations

import glob
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vk_llm import formats, hub
from vk_llm.source import Source, Stamp, stamps
from vkcore import VkcoreError

_INSTALL = "For GGUF files, install vk-gguf."


def source_of(model: str) -> Source | FileSource:
    """What MODEL means on the command line."""
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return Source.of(model)
    repository, _, tag = model.partition(":")
    if not os.path.exists(path) and tag and "/" in repository and hub.NAME.fullmatch(repository):
        if not formats.installed():
            raise VkcoreError(f"{model} names a file on the hub, and no installed plugin reads such files. {_INSTALL}")
        return FileSource(model, is_local=False)
    if not (os.path.exists(path) or path.suffix):
        return Source.of(model)
    is_claimed = formats.format_of(path) is not None
    if is_claimed and os.path.isfile(path):
        return FileSource(file_name(model), is_local=True)
    if is_claimed:
        raise VkcoreError(f"There is no file {model}. Check the path, or give OWNER/NAME:Q4_K_M for one on the hub.")
    if path.suffix.lower() == ".gguf":
        raise VkcoreError(f"No installed plugin reads {model}. {_INSTALL}")
    return Source.of(model)


def file_name(model: str) -> str:
    """An absolute path. A link keeps its own name, since the other parts of a model lie beside the link."""
    folder, name = os.path.split(os.path.expanduser(model))
    return os.path.join(os.path.realpath(folder), name)


@dataclass(frozen=True)
class FileSource:
    name: str  # OWNER/NAME:TAG, or a file's absolute path
    is_local: bool

    def on_disk(self) -> Path | None:
        """Finds the model's file without the network."""
        if self.is_local:
            return Path(self.name)
        if folder := hub.snapshot_on_disk(self._repository):
            with suppress(VkcoreError):  # the hub may have files that are not here
                _, names = self._choose([path.relative_to(folder).as_posix() for path in folder.rglob("*")])
                return folder / names[0] if all((folder / name).exists() for name in names) else None
        return None

    def fetch(self) -> Path:
        """Downloads the model's files, and returns the first."""
        if self.is_local:
            return Path(self.name)
        try:
            format, names = self._choose(hub.file_names(self._repository))
        except hub.HubUnreachable:
            if path := self.on_disk():
                return path
            raise
        if not self.on_disk() and (start := hub.start_of(self._repository, names[0])):
            format.check_start(start, self.name)
        return hub.download(self._repository, list(map(glob.escape, names)), in_subfolders=True) / names[0]

    def fingerprint(self, path: Path, with_code: bool) -> list[Stamp]:
        return stamps(path.parent, {os.path.relpath(part, path.parent) for part in _format(path).parts_of(path)})

    def read(self, path: Path) -> formats.StoredModel:
        return _format(path).read(path)

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]

    def _choose(self, names: list[str]) -> tuple[formats.ModelFormat, list[str]]:
        installed = formats.installed()
        for format in installed.values():
            if chosen := format.choose(names, self.name.partition(":")[2], self._repository):
                return format, chosen
        raise VkcoreError(
            f"{self._repository} holds no {' or '.join(installed)} file. Leave out the colon and what follows it."
        )


def _format(path: Path) -> formats.ModelFormat:
    if format := formats.format_of(path):
        return format
    raise VkcoreError(f"No installed plugin reads {path}. Check that the file is whole.")
