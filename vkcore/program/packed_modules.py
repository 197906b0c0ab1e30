"""Gives a PyTorch module a packed weight, which tracing sees as a call of `vkcore.dequantize`."""

from functools import cache
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import from_torch, to_torch
from vkcore.program.packed_weight import PackedWeight
from vkcore.program.weight_format import WeightFormat


def set_packed_weight(module: Any, name: str, weight: PackedWeight, *, columns: np.ndarray | None = None) -> None:
    """Replaces a matrix of `module` with `weight`. A compiled program keeps it packed.

    Reading the attribute then gives a new float32 tensor each time, so the module still runs eagerly. If `columns` is
    given, the matrix is `weight[:, columns]`, for formats whose groups are not made of neighbouring columns. Give two
    modules the same `weight` to tie them.
    """
    if columns is not None and not np.array_equal(np.sort(columns), np.arange(weight.shape[1])):
        raise VkcoreError(f"columns must list each of the weight's {weight.shape[1]} columns once.")
    _dequantize_op()
    for home in (module._parameters, module._buffers, vars(module)):
        home.pop(name, None)
    parts = {"codes": weight.codes, "scales": weight.scales, "table": weight.table}
    for part, array in (parts | {"columns": None if columns is None else columns.astype(np.int64)}).items():
        # Bytes, unlike floats, are left alone by casts such as `module.half()`.
        array = array.view(np.uint8) if part == "table" and array is not None else array
        module.register_buffer(f"{name}_{part}", None if array is None else to_torch(array))
    setattr(module, f"{name}_format", str(weight.format))
    module.__class__ = _with_property(module.__class__, name)


@cache
def _with_property(base: type, name: str) -> type:
    def read(module: Any) -> Any:
        import torch

        codes, scales, table, format, columns = (
            getattr(module, f"{name}_{part}") for part in ("codes", "scales", "table", "format", "columns")
        )
        matrix = _dequantize_op()(codes, scales, None if table is None else table.view(torch.float32), format)
        return matrix if columns is None else matrix.index_select(1, columns)

    return type(base.__name__, (base,), {name: property(read), "__module__": base.__module__})


@cache
def _dequantize_op() -> Any:
    import torch

    def dequantize(codes: Any, scales: Any, table: Any, format: str) -> Any:
        arrays = (None if tensor is None else from_torch(tensor) for tensor in (codes, scales, table))
        return torch.from_numpy(PackedWeight(WeightFormat.parse(format), *arrays).dequantize())  # type: ignore[arg-type]

    def empty_result(codes: Any, scales: Any, table: Any, format: str) -> Any:
        depth = WeightFormat.parse(format).depth_of(codes.shape, scales.shape, None if table is None else table.shape)
        return codes.new_empty((codes.shape[0], depth), dtype=torch.float32)

    schema = "(Tensor codes, Tensor scales, Tensor? table, str format) -> Tensor"
    op = torch.library.custom_op("vkcore::dequantize", dequantize, mutates_args=(), schema=schema)
    op.register_fake(empty_result)
    return op
