"""The tensors in a checkpoint's safetensors files."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from vk_checkpoints.errors import damaged, unsupported
from vkcore import VkcoreError
from vkcore.plugin import from_torch

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


class Files:
    """Opening reads only the headers, and refuses a file whose length disagrees with its header."""

    def __init__(self, folder: Path, chosen: str | None) -> None:
        """`chosen` is the file or the index that the config names, if it does."""
        self._handles = {path: _open(path) for path in _paths(folder, chosen)}
        self.homes = {name: path for path, handle in self._handles.items() for name in handle.keys()}  # noqa: SIM118

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._handles[self.homes[name]].get_slice(name).get_shape())

    def tensor(self, name: str) -> torch.Tensor:
        """A view of the mapped file."""
        return self._handles[self.homes[name]].get_tensor(name)

    def arrays(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Views of new mappings, so that the pages which were read leave this process when the arrays do."""
        homes = {name: self.homes[name] for name in names}
        handles = {path: _open(path) for path in set(homes.values())}
        tensors = {name: handles[path].get_tensor(name) for name, path in homes.items()}
        return {
            name: from_torch(tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor)
            for name, tensor in tensors.items()
        }


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except FileNotFoundError as error:
        raise damaged(path.name, "is missing") from error
    except safetensors.SafetensorError as error:
        raise damaged(path.name, f"is truncated, or is no safetensors file ({error})") from error


def _paths(folder: Path, chosen: str | None) -> list[Path]:
    name = chosen or next((name for name in (_SINGLE, _INDEX) if (folder / name).exists()), None)
    if name and name.endswith(".json"):
        try:
            return [
                folder / shard for shard in sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(name, "is not an index of shards") from error
    paths = (
        [folder / name] if name else sorted(folder.glob("*.safetensors"))
    )  # AutoGPTQ names its file by its settings.
    if not paths and any(folder.glob("*.bin")):
        raise unsupported("quantized weights in .bin files")
    if len(paths) != 1:
        raise VkcoreError(f"{folder} has neither {_SINGLE} nor {_INDEX}. Check that the model's files are whole.")
    return paths
