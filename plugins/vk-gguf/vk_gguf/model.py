"""Builds the Transformers model that a GGUF file holds."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from vk_llm.skeleton import Skeleton
from vk_llm.text import Codec

from vk_gguf import rotary, tensors
from vk_gguf.architectures import architecture_of
from vk_gguf.blocks import WIDENED
from vk_gguf.config import config_of
from vk_gguf.experts import find_stacks
from vk_gguf.header import StoredTensor, read_header
from vk_gguf.tokenizer import codec_of
from vkcore.plugin import PackedWeight, to_torch

_MAX_THREADS = 8  # more would only wait for the interpreter's lock


class GgufModel:
    """A `vk_llm.formats.StoredModel`. Whatever the headers can show to be wrong is refused when it is made."""

    def __init__(self, path: Path) -> None:
        self._header = header = read_header(path)
        self._architecture = architecture = architecture_of(header.metadata)
        self.config = config_of(header, architecture.model_type)
        settings = rotary.rotary_tensors(architecture.model_type)
        self._stacks = find_stacks(header, self.config.num_hidden_layers, architecture.interleaves_experts)
        stacked = {part.name: part for stack in self._stacks.values() for part in stack.parts}
        others = (tensor for name, tensor in header.tensors.items() if name not in settings and name not in stacked)
        self._weights = {architecture.key_of(tensor.name): tensor for tensor in others}
        self._tensors = [*self._weights.values(), *stacked.values()]
        for tensor in self._tensors:
            tensors.check_type(tensor)
        self._skeleton = Skeleton(self.config, header.metadata.name)
        shapes = {key: _shape_in_model(key, tensor) for key, tensor in self._weights.items()}
        self._skeleton.check({**shapes, **{key: stack.shape for key, stack in self._stacks.items()}})
        if rotary.DIVISORS in header.tensors:
            divisors = to_torch(rotary.read_divisors(header, rotary.DIVISORS, self.config.head_dim))
            for rates in self._skeleton.model.model.rotary_emb.buffers():
                rates /= divisors
        kinds = {tensor.kind for tensor in self._tensors}
        self.is_quantized = not kinds <= tensors.FLOATS.keys()
        self.precision = "fp32" if {kind.name for kind in kinds} == {"F32"} else "fp16"
        self.notes = []
        if widened := sorted(kind.name for kind in kinds if kind in WIDENED):
            self.notes.append(
                f"Weights in {', '.join(widened)} are widened to 4 bits, without loss. "
                "The model takes more memory than its file."
            )

    def codec(self) -> Codec:
        return codec_of(self._header.metadata, self.config.vocab_size)

    def load(self, progress: Callable[[int, int], None] = lambda done, total: None) -> Any:
        mappings: dict[Path, np.ndarray] = {}
        done, total = 0, sum(tensor.nbytes for tensor in self._tensors)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
            for key, tensor in self._weights.items():
                self._skeleton.fill(key, self._in_order(key, self._read(key, tensor, mappings, threads)))
                progress(done := done + tensor.nbytes, total)
            for key, stack in self._stacks.items():
                weight = stack.read(partial(self._read, key, mappings=mappings, threads=threads))
                if isinstance(weight, PackedWeight):
                    self._skeleton.fill_view(key, weight, is_transposed=stack.is_transposed)
                else:
                    self._skeleton.fill(key, weight)
                progress(done := done + sum(part.nbytes for part in stack.parts), total)
        return self._skeleton.finish()

    def _read(
        self, key: str, tensor: StoredTensor, mappings: dict[Path, np.ndarray], threads: Executor
    ) -> PackedWeight | np.ndarray:
        if len(tensor.shape) == 1:
            values = tensors.read_vector(tensor).reshape(_shape_in_model(key, tensor))
            return values - 1 if self._architecture.shifts_norms and key.endswith("norm.weight") else values
        if tensor.kind in tensors.FLOATS:
            return tensors.map_floats(tensor, mappings)
        return tensors.read_packed(tensor, threads)

    def _in_order(self, key: str, weight: PackedWeight | np.ndarray) -> PackedWeight | np.ndarray:
        """Puts the rows of Q and K where Transformers has them."""
        if not (self._architecture.pairs_rows and (".q_proj." in key or ".k_proj." in key)):
            return weight
        order = np.arange(weight.shape[0]).reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
        return weight.rows(order) if isinstance(weight, PackedWeight) else weight[order]


def _shape_in_model(key: str, tensor: StoredTensor) -> tuple[int, ...]:
    """A file may hold a matrix of one row as a vector."""
    return (1, *tensor.shape) if key.endswith("shared_expert_gate.weight") and len(tensor.shape) == 1 else tensor.shape
