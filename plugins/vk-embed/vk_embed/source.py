"""A sentence-transformers model's files. Its modules keep theirs in subfolders, which `modules.json` lists."""

import glob
import json
from pathlib import Path, PurePath

from vk_llm import hub
from vk_llm.errors import failing_as
from vk_llm.source import Source, Stamp, stamps

MODULES = "modules.json"
_MODULE_FILES = ("*.json", "*.safetensors", "*.bin")


class ModularSource(Source):
    def fetch_weights(self, folder: Path) -> None:
        super().fetch_weights(folder)
        if not self.is_local and (patterns := _patterns(folder)):
            hub.download(self.name, patterns, folder.name, in_subfolders=True)

    def fingerprint(self, folder: Path, with_code: bool) -> list[Stamp]:
        patterns = _patterns(folder) if (folder / MODULES).is_file() else []
        names = {str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern)}
        return super().fingerprint(folder, with_code) + stamps(folder, names)


def modules_of(folder: Path) -> list[tuple[str, str]]:
    """The class and the subfolder of each module, in order."""
    with failing_as(f"Cannot read {folder / MODULES}", "Give a model that sentence-transformers saved."):
        modules = [(str(each["type"]), str(each["path"])) for each in json.loads((folder / MODULES).read_bytes())]
        if not modules:
            raise ValueError("it lists no module")
        if any(PurePath(path).anchor or ".." in PurePath(path).parts for _, path in modules):
            raise ValueError("a module lies outside the model's folder")
    return modules


def _patterns(folder: Path) -> list[str]:
    return [f"{glob.escape(path)}/{files}" for _, path in modules_of(folder) if path for files in _MODULE_FILES]
