"""A mixture of experts in a file: its keys, and its tensors, which Transformers joins and lays out differently."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import Keys

from vk_gguf.header import Header, StoredTensor
from vk_gguf.metadata import CURE
from vkcore import VkcoreError
from vkcore.plugin import PackedWeight

Weight = PackedWeight | np.ndarray
# The tensors that make each parameter of a layer's experts. The first choice that the file has is taken.
_SOURCES = {"gate_up_proj": (("gate_up",), ("gate", "up")), "down_proj": (("down",),)}
_SUFFIXES = {"weight": "", "bias": "_bias"}


def expert_fields(header: Header, model_type: str, width: int) -> dict[str, Any]:
    """The fields of the config for experts. `width` is the file's width of a dense layer."""
    metadata, keys = header.metadata, Keys.LLM
    count, used = metadata.size(keys.EXPERT_COUNT), metadata.size(keys.EXPERT_USED_COUNT)
    if used > count:
        metadata.refuse(keys.EXPERT_USED_COUNT, f"it has only {count} experts")
    fields = {"num_experts_per_tok": used}
    if model_type == "mixtral":
        return fields | {"num_local_experts": count}
    # Old files state neither width, and their tensors tell.
    own = metadata.size(keys.EXPERT_FEED_FORWARD_LENGTH, _depth(header, "ffn_down_exps", width))
    if model_type == "gpt_oss":
        return fields | {"num_local_experts": count, "intermediate_size": own}
    fields |= {"num_experts": count, "moe_intermediate_size": own, "norm_topk_prob": model_type != "qwen2_moe"}
    shared = metadata.get(keys.EXPERT_SHARED_FEED_FORWARD_LENGTH, int, _depth(header, "ffn_down_shexp", width))
    return fields | ({} if model_type == "qwen3_moe" else {"shared_expert_intermediate_size": shared})


def _depth(header: Header, part: str, default: int) -> int:
    tensor = header.tensors.get(f"blk.0.{part}.weight")
    return tensor.shape[-1] if tensor else default


@dataclass(frozen=True)
class Stack:
    """One parameter of a layer's experts: a tensor [experts, rows, ...], or two whose rows each expert has in turn."""

    parts: tuple[StoredTensor, ...]
    is_interleaved: bool  # The two parts' rows alternate, and the model holds each matrix transposed.

    @property
    def is_transposed(self) -> bool:
        return self.is_interleaved and len(self.parts[0].shape) == 3

    @property
    def shape(self) -> tuple[int, ...]:
        """As the model has it."""
        experts, rows, *depth = self.parts[0].shape
        rows *= len(self.parts)
        return (experts, *depth, rows) if self.is_transposed else (experts, rows, *depth)

    def read(self, read_part: Callable[[StoredTensor], Weight]) -> Weight:
        """Floats in the model's shape, or a packed matrix with all the experts' rows."""
        parts: list[Any] = [read_part(part) for part in self.parts]
        if isinstance(first := parts[0], PackedWeight):
            codes, scales = (self._joined([getattr(part, name) for part in parts]) for name in ("codes", "scales"))
            return replace(first, codes=codes, scales=scales)
        rows = self._joined(parts).reshape(self.shape[0], -1, *self.parts[0].shape[2:])
        return rows.swapaxes(1, 2) if self.is_transposed else rows

    def _joined(self, arrays: list[np.ndarray]) -> np.ndarray:
        experts, rows = self.parts[0].shape[:2]
        cut = [array.reshape(experts, rows, -1) for array in arrays]
        joined = np.stack(cut, 2 if self.is_interleaved else 1) if cut[1:] else cut[0]
        return joined.reshape(-1, joined.shape[-1])


def find_stacks(header: Header, layers: int, is_interleaved: bool) -> dict[str, Stack]:
    """By their keys in the model's `state_dict`."""
    stacks = {}
    for layer in range(layers):
        for parameter, choices in _SOURCES.items():
            for stored, suffix in _SUFFIXES.items():
                names = ([f"blk.{layer}.ffn_{part}_exps.{stored}" for part in choice] for choice in choices)
                whole = next((some for some in names if header.tensors.keys() >= set(some)), None)
                if whole and not (is_interleaved and "gate_up" in whole[0]):
                    parts = tuple(header.tensors[name] for name in whole)
                    _check_alike(parts, 3 if stored == "weight" else 2)
                    stacks[f"model.layers.{layer}.mlp.experts.{parameter}{suffix}"] = Stack(parts, is_interleaved)
    return stacks


def _check_alike(parts: tuple[StoredTensor, ...], rank: int) -> None:
    first, last = parts[0], parts[-1]
    if len(first.shape) != rank or first.shape != last.shape:
        raise VkcoreError(f"{first.path} is damaged: {last.name} has the shape {list(last.shape)}. {CURE}")
    if first.kind != last.kind:
        raise VkcoreError(
            f"{first.path} holds {first.name} as {first.kind.name} and {last.name} as {last.kind.name}, but the two "
            "must have one type. Choose another quantization, such as Q4_K_M."
        )
