"""A quantized matrix in the one form that every importer makes and every packed kernel reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import to_torch
from vkcore.program.code_planes import pack_codes, unpack_codes
from vkcore.program.dtypes import NAMES, NUMPY
from vkcore.program.graph import Graph, Node, Value
from vkcore.program.op_names import DEQUANTIZE
from vkcore.program.weight_format import BLOCK, WeightFormat

_CHUNK = 1 << 20  # weights
_LARGEST_FACTOR = 128  # an int8
_HALF_MAX = 65504


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """Make one with `pack`. `codes` and `scales` hold a row of bytes for each row of the matrix."""

    format: WeightFormat
    codes: np.ndarray
    scales: np.ndarray
    table: np.ndarray | None = None

    @staticmethod
    def pack(
        codes: np.ndarray,
        scales: np.ndarray,
        *,
        bits: int,
        zero: int = 0,
        table: Sequence[float] | np.ndarray | None = None,
        offsets: np.ndarray | None = None,
        scale_factors: np.ndarray | None = None,
        offset_factors: np.ndarray | None = None,
    ) -> PackedWeight:
        """Packs, without loss, the matrix `scales * scale_factors * levels + offsets * offset_factors`.

        `codes` is uint8 [rows, depth], and a level is `code - zero` or `table[code]`. `scales` and `offsets` are
        floats [rows, groups], and the factors are int8 [rows, a multiple of groups]. `depth` is a multiple of 32, and
        the weights that share an entry number 16 or a multiple of 32.
        """
        if codes.dtype != np.uint8 or codes.ndim != 2 or not codes.size or codes.shape[1] % BLOCK:
            raise VkcoreError(
                f"Cannot pack codes of type {codes.dtype}{list(codes.shape)}. "
                f"Give a uint8 matrix whose rows are a multiple of {BLOCK} long."
            )
        floats = [scales] if offsets is None else [scales, offsets]
        factors = [array for array in (scale_factors, offset_factors) if array is not None]
        levels = None if table is None else np.array(table, np.float32)
        try:
            if factors and (len(factors) != len(floats) or scale_factors is None or factors[0].dtype != np.int8):
                raise ValueError("factors are int8, and come for the scales and the offsets alike")
            sizes = _run_length(codes, floats), _run_length(codes, factors) if factors else 0
            dtype = NAMES.get(scales.dtype, str(scales.dtype))
            format = WeightFormat(bits, sizes[0], zero, dtype, offsets is not None, sizes[1]).checked()
            if int(codes.max()) >> bits:
                raise ValueError(f"the code {codes.max()} has more than {bits} bits")
            depth = codes.shape[1]
            weight = PackedWeight(
                format, pack_codes(codes, format), _scale_rows(format, depth, floats, factors), levels
            )
            format.depth_of(weight.codes.shape, weight.scales.shape, None if levels is None else levels.shape)
        except ValueError as error:
            raise VkcoreError(f"Cannot pack this weight: {error}.") from error
        return weight

    @staticmethod
    def concatenate(parts: Sequence[PackedWeight]) -> PackedWeight:
        """The rows of all the parts. Packing a large matrix a few rows at a time keeps the memory needed small."""
        if len({part._kind for part in parts}) != 1:
            raise VkcoreError("Only packed weights of one format, table and width can be joined.")
        codes, scales = (np.concatenate([getattr(part, name) for part in parts]) for name in ("codes", "scales"))
        return replace(parts[0], codes=codes, scales=scales)

    @property
    def _kind(self) -> tuple[Any, ...]:
        return self.format, self.shape[1], None if self.table is None else self.table.tobytes()

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.format.depth_of(self.codes.shape, self.scales.shape, None)

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def rows(self, index: slice | np.ndarray) -> PackedWeight:
        """The matrix of these rows, in this order."""
        return replace(self, codes=self.codes[index], scales=self.scales[index])

    def dequantize(self) -> np.ndarray:
        """The matrix in float32."""
        count, depth = self.shape
        result, step = np.empty((count, depth), np.float32), max(1, _CHUNK // depth)
        levels = np.arange(256, dtype=np.float32) - self.format.zero if self.table is None else self.table
        for start in range(0, count, step):
            part, values = self.rows(slice(start, start + step)), result[start : start + step]
            levels.take(unpack_codes(part.codes, self.format, depth), out=values, mode="clip")
            with np.errstate(all="ignore"):
                terms = part.scales_and_offsets()
                values = values.reshape(*terms.shape[:2], -1)
                values *= terms[..., :1]
                if self.format.has_offsets:
                    values += terms[..., 1:]
        return result

    def peaks(self) -> np.ndarray:
        """For each run of weights that share a scale, the largest magnitude that any code would give: [rows, runs]."""
        levels = np.array([0, (1 << self.format.bits) - 1]) - self.format.zero if self.table is None else self.table
        low, high, terms = float(np.nanmin(levels)), float(np.nanmax(levels)), self.scales_and_offsets()
        if not self.format.has_offsets:
            return np.abs(terms[..., 0]) * max(-low, high)
        return np.abs(terms[..., 0] * ((high + low) / 2) + terms[..., 1]) + np.abs(terms[..., 0]) * ((high - low) / 2)

    def peak(self) -> float:
        """The largest of the `peaks`."""
        step = max(1, 4 * _CHUNK // self.shape[1])
        return max(float(self.rows(slice(at, at + step)).peaks().max()) for at in range(0, len(self.codes), step))

    def fits_half(self) -> bool:
        """Whether float16 has the range for every weight. The float scales mostly settle that, which is quick."""
        import torch

        format = self.format
        floats = to_torch(np.ascontiguousarray(self.scales[:, : format.group_bytes(self.shape[1])]))
        largest = float(floats.view(getattr(torch, format.scale_dtype)).abs().amax())
        level = 1 << format.bits if self.table is None else float(np.nanmax(np.abs(self.table))) + 1
        return (
            largest * (_LARGEST_FACTOR if format.factor_size else 1) * level <= _HALF_MAX or not self.peak() > _HALF_MAX
        )

    def scales_and_offsets(self) -> np.ndarray:
        """Each run's scale, and its offset if it has one, with the factors applied: float32 [rows, runs, 1 or 2]."""
        floats, factors = _scale_parts(self.format, self.shape[1], np.ascontiguousarray(self.scales))
        if not self.format.factor_size:
            return floats.astype(np.float32)
        return floats.astype(np.float32).repeat(factors.shape[1] // floats.shape[1], 1) * factors

    def add_to(self, graph: Graph, name: str) -> Value:
        """Adds the node that gives the matrix in float32, and returns its result. Kernels then read it packed."""
        args = {
            "codes": Value.constant(self.codes, f"{name}.codes"),
            "scales": Value.constant(self.scales, f"{name}.scales"),
            "table": None if self.table is None else Value.constant(self.table, f"{name}.table"),
            "format": str(self.format),
        }
        return graph.add(DEQUANTIZE, args, Value("float32", self.shape, name))

    @staticmethod
    def of_node(node: Node) -> PackedWeight | None:
        """The weight that a node has as its arguments `codes`, `scales`, `table` and `format`, if it is constant."""
        values = [node[name] for name in ("codes", "scales", "table")]
        if not all(value is None or value.is_constant for value in values):
            return None
        return PackedWeight(WeightFormat.parse(node["format"]), *(value and value.data for value in values))


def _run_length(codes: np.ndarray, arrays: list[np.ndarray]) -> int:
    """How many neighbouring codes share each entry of these arrays."""
    first, last = arrays[0], arrays[-1]
    if (first.shape, first.dtype) != (last.shape, last.dtype):
        raise ValueError("the offsets need the shape and dtype of the scales")
    if first.ndim != 2 or len(first) != len(codes) or not first.size or codes.shape[1] % first.shape[1]:
        raise ValueError(f"scales of shape {list(first.shape)} do not divide codes of shape {list(codes.shape)}")
    return codes.shape[1] // first.shape[1]


def _scale_rows(format: WeightFormat, depth: int, floats: list[np.ndarray], factors: list[np.ndarray]) -> np.ndarray:
    rows = np.zeros((len(floats[0]), format.scale_bytes(depth)), np.uint8)
    for target, sources in zip(_scale_parts(format, depth, rows), (floats, factors), strict=True):
        for index, source in enumerate(sources):
            target[..., index] = source
    return rows


def _scale_parts(format: WeightFormat, depth: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Views of the floats and of the factors in rows of scales, each as [rows, entries, 1 or 2]."""
    width, start = 1 + format.has_offsets, format.group_bytes(depth)
    groups, runs = depth // format.group_size, depth // format.factor_size if format.factor_size else 0
    floats = rows.view(NUMPY[format.scale_dtype])[:, : groups * width].reshape(len(rows), groups, width)
    return floats, rows.view(np.int8)[:, start : start + runs * width].reshape(len(rows), runs, width)
