"""Finds the plugin that reads an already quantized checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

import importlib_metadata

from vk_llm.errors import failing_as
from vkcore import VkcoreError

GROUP = "vk_llm.checkpoints"
_KEYS = ("quantization_config", "compression_config")


class CheckpointReader(Protocol):
    """What an entry point of the group `vk_llm.checkpoints` gives. The entry's name is the `quant_method`."""

    def check(self, quantization_config: dict[str, Any]) -> None:
        """Raises a VkcoreError for a variant that it cannot read. It is called before the weights are downloaded."""

    def load(self, folder: Path, config: Any, trust_remote_code: bool) -> Any:
        """The Transformers model, with packed weights."""


def reader_for(name: str, fields: dict[str, Any]) -> CheckpointReader | None:
    """The reader for the checkpoint whose config.json has these fields, or None if it is not quantized.

    Transformers skips a method that it does not know, and would read the stored codes as if they were weights.
    """
    for key in _KEYS:
        if settings := fields.get(key):
            return _reader(name, key, settings)
    parts = (item for item in fields.values() if isinstance(item, dict))  # such as the config of the text model
    return next(filter(None, (reader_for(name, part) for part in parts)), None)


def _reader(name: str, key: str, settings: Any) -> CheckpointReader:
    method = settings.get("quant_method") if isinstance(settings, dict) else settings
    if not method:
        method = "bitsandbytes" if settings.get("load_in_4bit") or settings.get("load_in_8bit") else "unnamed"
    installed = {entry.name: entry for entry in importlib_metadata.entry_points(group=GROUP)}
    if not isinstance(settings, dict) or str(method).lower() not in installed:
        known = f"Installed plugins read {', '.join(sorted(installed))}" if installed else "vk-checkpoints reads some"
        raise VkcoreError(
            f"{name} is already quantized, by a method that is not supported: its {key} says {method!r}. {known}. "
            "Give the model's unquantized checkpoint, with --quantize int4 if you want 4-bit weights."
        )
    with failing_as(f"Cannot import the plugin that reads {method} checkpoints", "Install it again."):
        reader = installed[str(method).lower()].load()
    with failing_as(f"Cannot read the {key} of {name}", "Check its config.json."):
        reader.check(settings)
    return reader
