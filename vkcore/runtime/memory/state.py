"""A model's mutable buffers, which all its methods share and which keep their values from call to call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.tensor import Tensor
from vkcore.program.contents import CompiledMethod
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Value


class State:
    """A buffer lives either on the GPU, where `tensors` has it, or on the host."""

    def __init__(self, methods: Iterable[CompiledMethod], sizes: Mapping[str, int], on_gpu: Collection[str]) -> None:
        self.values: dict[str, Value] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for _, graph, signature in methods:
            for value in graph.values():
                if value.mutable and self.values.setdefault(value.name, value) is value:
                    shape = signature.shape_by_name(value)
                    self.shapes[value.name] = tuple(sizes[dim] if isinstance(dim, str) else dim for dim in shape)
        self.tensors = {name: self._describe(name) for name in self.values if name in on_gpu}
        self.written: dict[str, np.ndarray] = {}  # the buffers on the host that no longer hold their first value

    def find(self, name: str) -> Value:
        if not isinstance(name, str) or name not in self.values:
            raise VkcoreError(f"No mutable buffer is named {name!r}. There are: {', '.join(self.values) or 'none'}.")
        return self.values[name]

    def first_value(self, name: str) -> np.ndarray:
        """The buffer as it was at compile time. One that `load` gave another size starts as zeros."""
        data = self.values[name].data
        assert data is not None
        return data if data.shape == self.shapes[name] else np.broadcast_to(np.zeros((), data.dtype), self.shapes[name])

    def on_host(self, name: str) -> np.ndarray:
        if name in self.written:
            return self.written[name]
        return self.first_value(name).astype(NUMPY[self.values[name].dtype], copy=False)

    def write_on_host(self, name: str, content: np.ndarray, row: int | None) -> None:
        if row is None:
            self.written[name] = content.copy()
            return
        whole = self.on_host(name).copy()  # the old array may be the program's own, or a result that a caller holds
        whole[row] = content
        self.written[name] = whole

    def check_row(self, name: str, row: int) -> int:
        shape = self.shapes[name]
        if not isinstance(row, int | np.integer) or isinstance(row, bool) or not (shape and 0 <= row < shape[0]):
            raise VkcoreError(f"Buffer {name} has the shape {list(shape)}, and so no row {row!r}. Rows count from 0.")
        return int(row)

    def _describe(self, name: str) -> Tensor:
        try:
            return Tensor.allocate(self.shapes[name], self.values[name].dtype, "state")
        except ValueError as error:
            raise VkcoreError(f"Buffer {name} is too large: {error}.") from error


def choose_sizes(methods: Iterable[CompiledMethod], given: Mapping[str, int]) -> dict[str, int]:
    """The dynamic sizes of the buffers, by name: those `given`, and the defaults for the rest."""
    if not isinstance(given, Mapping):
        raise VkcoreError(f"sizes= takes a dict from names to integers, not a {type(given).__name__}.")
    sizes: dict[str, int] = {}
    for method in methods:
        for name, symbol, default in method.signature.buffer_sizes:
            size, (_, low, high) = given.get(name, sizes.get(name, default)), method.signature.symbols[symbol]
            low, high = max(low or 0, 0), 2**31 - 1 if high is None else high
            if not isinstance(size, int | np.integer) or isinstance(size, bool) or not low <= size <= high:
                raise VkcoreError(f"The size {name} must be an integer from {low} to {high}, not {size!r}.")
            sizes[name] = int(size)
    if unknown := [name for name in given if name not in sizes]:
        raise VkcoreError(
            f"The program has no size named {unknown[0]!r}. It has: {', '.join(sizes) or 'none'}. "
            "Compile with dynamic_buffers= to add one."
        )
    return sizes
