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

from vk_gguf import hybrids, rotary, tensors
from vk_gguf.architectures import architecture_of
from vk_gguf.blocks import WIDENED, moved_runs
from vk_gguf.config import config_of
from vk_gguf.experts import Weight, find_stacks
from vk_gguf.header import StoredTensor, read_header
from vk_gguf.tensors import Piece
from vk_gguf.tokenizer import codec_of
from vkcore.plugin import PackedWeight, to_torch

_MAX_THREADS = 8  # more would only wait for the interpreter's lock


class GgufModel:
    """A `vk_llm.formats.StoredModel`. Whatever the headers can show to be wrong is refused when it is made."""

    def __init__(self, path: Path) -> None:
        self._header = header = read_header(path)
        self._architecture = architecture = architecture_of(header.metadata)
        self.config = config_of(header, architecture.model_type)
        self._weights: dict[str, Piece] = {}
        if architecture.model_type in hybrids.MODEL_TYPES:
            header = hybrids.without_draft_layers(header)
            self._weights = hybrids.find_pieces(header, self.config, architecture.tiles_heads)
        self._stacks = find_stacks(header, self.config.num_hidden_layers, architecture.interleaves_experts)
        placed = {part.name for stack in self._stacks.values() for part in stack.parts}
        placed |= {piece.tensor.name for piece in self._weights.values()}
        settings = rotary.rotary_tensors(architecture.model_type)
        self._tensors = [tensor for name, tensor in header.tensors.items() if name not in settings]
        self._weights |= {architecture.key_of(x.name): Piece(x) for x in self._tensors if x.name not in placed}
        for tensor in self._tensors:
            tensors.check_type(tensor)
        self._skeleton = Skeleton(self.config, header.metadata.name)
        shapes = {key: _shape_in_model(key, piece) for key, piece in self._weights.items()}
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
        stored = [piece.tensor for piece in self._weights.values()]
        stored += [part for stack in self._stacks.values() for part in stack.parts]
        done, total = 0, sum(tensor.nbytes for tensor in stored)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
            read = partial(_read, mappings=mappings, threads=threads)
            for key, piece in self._weights.items():
                self._skeleton.fill(key, self._as_in_model(key, piece, read(piece.tensor, piece.column_runs)))
                progress(done := done + piece.tensor.nbytes, total)
            for key, stack in self._stacks.items():
                weight = stack.read(read)
                if isinstance(weight, PackedWeight):
                    self._skeleton.fill_view(key, weight, is_transposed=stack.is_transposed)
                else:
                    self._skeleton.fill(key, weight)
                progress(done := done + sum(part.nbytes for part in stack.parts), total)
        return self._skeleton.finish()

    def _as_in_model(self, key: str, piece: Piece, weight: Weight) -> Weight:
        """Undoes what llama.cpp's converter did to a parameter."""
        rows = piece.rows
        if self._architecture.pairs_rows and (".q_proj." in key or ".k_proj." in key):
            rows = np.arange(weight.shape[0]).reshape(-1, self.config.head_dim // 2, 2).swapaxes(1, 2).reshape(-1)
        if rows is not None and not np.array_equal(rows, np.arange(weight.shape[0])):
            weight = weight.rows(rows) if isinstance(weight, PackedWeight) else weight[rows]
        if isinstance(weight, PackedWeight):
            return weight
        if self._architecture.shifts_norms and key.endswith("norm.weight") and ".linear_attn." not in key:
            weight = weight - 1
        elif key.endswith(".A_log"):
            weight = hybrids.log_of_rates(piece.tensor, weight)
        return weight.reshape(_shape_in_model(key, piece))


def _read(
    tensor: StoredTensor, column_runs: np.ndarray | None = None, *, mappings: dict[Path, np.ndarray], threads: Executor
) -> Weight:
    if len(tensor.shape) == 1:
        return tensors.read_vector(tensor)
    if tensor.kind not in tensors.FLOATS:
        return tensors.read_packed(tensor, threads, column_runs)
    floats = tensors.map_floats(tensor, mappings)
    return floats if column_runs is None else moved_runs(floats, column_runs)


def _shape_in_model(key: str, piece: Piece) -> tuple[int, ...]:
    """A file may leave out an axis of size 1."""
    if key.endswith(".conv1d.weight"):
        return piece.shape[0], 1, *piece.shape[1:]
    return (1, *piece.shape) if key.endswith("shared_expert_gate.weight") and len(piece.shape) == 1 else piece.shape
