"""Reads a tensor's data. No float copy of a matrix is made."""

from __future__ import annotations

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from vk_gguf.blocks import READERS, pack_rows
from vk_gguf.header import StoredTensor
from vk_gguf.metadata import CURE
from vkcore import VkcoreError
from vkcore.plugin import PackedWeight

FLOATS: dict[Type, Any] = {Type.F32: np.float32, Type.F16: np.float16, Type.BF16: ml_dtypes.bfloat16}
_CHUNK = 1 << 21  # weights


@dataclass(frozen=True, eq=False)
class Piece:
    """A parameter of the model: these rows of a tensor, with its columns reordered as `pack_rows` says."""

    tensor: StoredTensor
    rows: np.ndarray | None = None
    column_runs: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.rows is None else (len(self.rows), *self.tensor.shape[1:])


def check_type(tensor: StoredTensor) -> None:
    if tensor.kind not in FLOATS and tensor.kind not in READERS:
        raise VkcoreError(
            f"{tensor.path} holds {tensor.name} as {tensor.kind.name}, which is not supported. "
            "Choose another quantization, such as Q4_K_M."
        )


def read_vector(tensor: StoredTensor) -> np.ndarray:
    """As float32."""
    values = quants.dequantize(_read_rows(tensor, 0, 1), tensor.kind).reshape(-1)
    _check_finite(tensor, values)
    return values


def map_floats(tensor: StoredTensor, mappings: dict[Path, np.ndarray]) -> np.ndarray:
    """A view of the file. Each mapping holds a descriptor open, so a file's tensors share one, kept in `mappings`."""
    if tensor.path not in mappings:
        mappings[tensor.path] = np.memmap(tensor.path, mode="c").view(np.ndarray)
    data = mappings[tensor.path][tensor.offset : tensor.offset + tensor.nbytes]
    return data.view(FLOATS[tensor.kind]).reshape(tensor.shape)


def read_packed(tensor: StoredTensor, threads: Executor, column_runs: np.ndarray | None = None) -> PackedWeight:
    """A stack of matrices becomes one matrix of all their rows."""
    count, depth = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    step, first = max(1, _CHUNK // depth), pack_rows(_read_rows(tensor, 0, 1), tensor.kind, column_runs)
    codes, scales = (np.empty((count, part.shape[1]), np.uint8) for part in (first.codes, first.scales))

    def convert(start: int) -> None:
        part = pack_rows(_read_rows(tensor, start, min(step, count - start)), tensor.kind, column_runs)
        with np.errstate(all="ignore"):
            _check_finite(tensor, part.scales_and_offsets())
        codes[start : start + step], scales[start : start + step] = part.codes, part.scales

    list(threads.map(convert, range(0, count, step)))
    return replace(first, codes=codes, scales=scales)


def _read_rows(tensor: StoredTensor, start: int, count: int) -> np.ndarray:
    """The file is read and not mapped, since its pages would count as this process's memory beside the packed copy."""
    size = tensor.row_bytes
    return np.fromfile(tensor.path, np.uint8, count * size, offset=tensor.offset + start * size).reshape(count, size)


def _check_finite(tensor: StoredTensor, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise VkcoreError(f"{tensor.path} is damaged: {tensor.name} holds numbers that are not finite. {CURE}")
