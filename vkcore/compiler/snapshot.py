"""Gives a program its own copy of the weights, so that later changes to the module do not reach it."""

import numpy as np
import torch

from vkcore.program.arrays import CHUNK_BYTES, digest_of, from_torch, is_filled, to_torch
from vkcore.program.dtypes import ITEMSIZE, NUMPY
from vkcore.program.graph import Graph, Value
from vkcore.program.spill import is_own, spilling

_IN_MEMORY_BYTES = 512 << 20  # beyond this the copy goes to a temporary file, and is mapped


def snapshot_data(graphs: list[Graph]) -> None:
    """Where several methods hold the same data, they end up with one array between them."""
    values = [value for graph in graphs for value in graph.values() if value.data is not None]
    twins: dict[object, list[Value]] = {}
    for value in values:
        assert value.data is not None
        key = (digest_of(value.data), value.data.shape, value.data.dtype, value.dtype) if graphs[1:] else value
        twins.setdefault(key, []).append(value)
    _copy([first for first, *_ in twins.values()])
    for first, *others in twins.values():
        for value in others:
            value.data = first.data


def _copy(values: list[Value]) -> None:
    borrowed = []
    for value in values:
        assert value.data is not None
        if value.mutable and value.data.size > 1 and _is_all_zero(value.data):
            value.data = np.broadcast_to(np.zeros((), NUMPY[value.dtype]), value.data.shape)
        elif not is_own(value.data) or _stored_dtype(value) != value.data.dtype:
            borrowed.append(value)
    if sum(value.data.nbytes for value in borrowed if value.data is not None) <= _IN_MEMORY_BYTES:
        for value in borrowed:
            value.data = _converted(value.data, _stored_dtype(value))
        return
    with spilling() as spill:
        for value in borrowed:
            assert value.data is not None
            dtype, rows = _stored_dtype(value), np.atleast_1d(value.data)
            step = max(1, len(rows) * CHUNK_BYTES // max(rows.nbytes, 1))
            chunks = (_converted(rows[start : start + step], dtype) for start in range(0, len(rows), step))
            value.data = spill.write(chunks, value.data.shape, dtype)


def _is_all_zero(array: np.ndarray) -> bool:
    return not np.ascontiguousarray(array.flat[:1] if is_filled(array) else array).view(np.uint8).any()


def _stored_dtype(value: Value) -> np.dtype:
    assert value.data is not None
    # Vectors are small, and one left in bfloat16 would make every load wait for ml_dtypes' import.
    stays_narrow = value.rank > 1 and value.data.itemsize < ITEMSIZE[value.dtype]
    return value.data.dtype if stays_narrow else NUMPY[value.dtype]


def _converted(array: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    assert array is not None
    target = to_torch(np.empty((), dtype)).dtype
    return from_torch(to_torch(array).to(target, memory_format=torch.contiguous_format, copy=True))
