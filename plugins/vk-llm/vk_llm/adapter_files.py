"""Reads the folder of a PEFT LoRA adapter, and refuses what cannot be applied faithfully."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from vk_llm.errors import failing_as
from vkcore import VkcoreError

_CONFIG = "adapter_config.json"
_CHECK_FILES = "Check that the adapter's files are whole."
_MERGE = "Merge the adapter with PEFT's merge_and_unload(), and give the merged model."
# PEFT keeps gaining options, so any that is set and is not in one of these two lists is refused.
_APPLIED = (
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias", "bias"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "peft_type", "task_type", "init_lora_weights"),
)
# These describe training, or choose the layers, which the tensors' names tell as well.
_IRRELEVANT = (
    *("auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config", "loftq_config"),
    *("megatron_core", "qalora_group_size", "runtime_config", "corda_config", "lora_ga_config", "astra_config"),
)
# Other ways to start an adapter, such as PiSSA, also change the base model's weights.
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
_PREFIX = "base_model.model."
_ROLES = {
    "lora_A.weight": "down",
    "lora_embedding_A": "down",
    "lora_B.weight": "up",
    "lora_embedding_B": "up",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}


@dataclass(frozen=True)
class Update:
    """Adds `up @ down` to a layer's matrix [outputs, inputs]. With `magnitude`, each row then gets that length."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor | None
    magnitude: torch.Tensor | None


@dataclass(frozen=True)
class Adapter:
    updates: dict[str, Update]  # by the module's path
    replacements: dict[str, torch.Tensor]  # Whole tensors, such as biases and those of `modules_to_save`.
    shared: frozenset[str]  # The replacements that also go to any weight that is tied to them.


def read_adapter(folder: Path) -> Adapter:
    config = _read_config(folder)
    layers: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    replacements, shared = {}, set()
    for stored, tensor in _read_tensors(folder).items():
        name = stored.removeprefix(_PREFIX)
        path, _, rest = name.partition(".lora_")
        if rest and f"lora_{rest}" not in _ROLES:
            raise VkcoreError(f"The adapter in {folder} holds {stored}, which is no part of plain LoRA. {_MERGE}")
        if rest:
            layers[path][_ROLES[f"lora_{rest}"]] = tensor.float()
        else:
            replacements[key := name.replace(".base_layer.", ".")] = tensor
            if key != name or config.get("ensure_weight_tying"):
                shared.add(key)
    if not layers:
        raise VkcoreError(f"The adapter in {folder} holds no LoRA matrices. {_CHECK_FILES}")
    with failing_as(f"The adapter in {folder} does not fit its {_CONFIG}", _CHECK_FILES):
        updates = {path: _update(path, parts, config) for path, parts in layers.items()}
    return Adapter(updates, replacements, frozenset(shared))


def _read_config(folder: Path) -> dict[str, Any]:
    with failing_as(f"Cannot read {folder / _CONFIG}", "Give the folder that PEFT's save_pretrained() wrote."):
        config = {**json.loads((folder / _CONFIG).read_bytes())}
    refused = [key for key, allowed in _CHOICES.items() if config.get(key) not in allowed]
    refused += [key for key, value in config.items() if value and key not in (*_APPLIED, *_IRRELEVANT)]
    if refused:
        raise VkcoreError(
            f"The adapter in {folder} has {refused[0]}={config.get(refused[0])!r:.60}, which is not supported. {_MERGE}"
        )
    return config


def _read_tensors(folder: Path) -> dict[str, torch.Tensor]:
    path, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    with failing_as(f"Cannot read the weights of the adapter in {folder}", _CHECK_FILES):
        if pickled.exists() and not path.exists():
            return dict(torch.load(pickled, map_location="cpu", weights_only=True))
        return safetensors.torch.load_file(path)


def _update(path: str, parts: dict[str, torch.Tensor], config: dict[str, Any]) -> Update:
    def setting(patterns: str, default: str) -> Any:
        chosen = (config.get(patterns) or {}).items()
        return next((value for key, value in chosen if re.fullmatch(rf"(.*\.)?({key})", path)), config.get(default, 8))

    rank, alpha = setting("rank_pattern", "r"), setting("alpha_pattern", "lora_alpha")
    needed = {"down", "up", *["magnitude"] * bool(config.get("use_dora"))}
    if parts.keys() - {"bias"} != needed:
        raise ValueError(f"{path} has the tensors {sorted(parts)}, and not {sorted(needed)}")
    down, up = parts["down"], parts["up"]
    if (down.ndim, up.ndim) != (2, 2) or not len(down) == up.shape[1] == rank:
        raise ValueError(f"{path} does not have two matrices of rank {rank}")
    if any(parts[role].shape != up.shape[:1] for role in parts.keys() - {"down", "up"}):
        raise ValueError(f"the tensors of {path} differ in their number of outputs")
    if not all(tensor.isfinite().all() for tensor in parts.values()):
        raise ValueError(f"{path} has weights that are not finite")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Update(down, up * scale, parts["bias"] * scale if "bias" in parts else None, parts.get("magnitude"))
