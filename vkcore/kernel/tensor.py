"""A tensor on the GPU, as kernels see it while a call is planned."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from vkcore.program.dtypes import ITEMSIZE

MAX_ELEMENTS = 2**31 - 1  # shaders index elements with 32 bits


@dataclass(eq=False, slots=True)
class Storage:
    """A range of memory, aligned to 256 bytes and readable up to the next multiple of 16."""

    size: int
    # "arena" for an activation; "weight"; "state" for a mutable buffer; "control" for the fault status and counters;
    # "input" and "output" for what is staged for the host; "external" for the memory of a DeviceTensor.
    kind: str = "arena"
    copies_weight: bool = False

    @property
    def holds_weight(self) -> bool:
        return self.kind == "weight" or self.copies_weight


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return _dense_strides(tuple(shape))


@lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """An empty tensor's other sizes count too, as its strides are their products."""
    sizes = tuple(map(operator.index, shape))
    if sizes and (min(sizes) < 0 or math.prod(filter(None, sizes)) > MAX_ELEMENTS):
        raise ValueError(f"a tensor of shape {list(shape)} is outside 0 to {MAX_ELEMENTS} elements")
    return sizes


@dataclass(frozen=True, slots=True)
class Tensor:
    """Strides and offset count elements and are never negative. The methods return views."""

    storage: Storage
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def allocate(shape: Sequence[int], dtype: str, kind: str = "arena") -> Tensor:
        shape = _checked_shape(shape)
        return Tensor(Storage(math.prod(shape) * ITEMSIZE[dtype], kind), dtype, shape, _dense_strides(shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def is_dense(self) -> bool:
        """Whether the elements lie in row-major order with no gaps."""
        if self.strides == _dense_strides(self.shape):
            return True
        step = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != step:
                return 0 in self.shape
            step *= size
        return True

    @property
    def order(self) -> tuple[int, ...]:
        """Its axes from the outermost in memory to the innermost."""
        if self.is_dense:
            return tuple(range(self.rank))
        return tuple(sorted(range(self.rank), key=lambda axis: -self.strides[axis]))

    @property
    def extent(self) -> tuple[int, int]:
        """The bytes of its storage that it spans, as (first, past the last)."""
        itemsize = ITEMSIZE[self.dtype]
        start = self.offset * itemsize
        if 0 in self.shape:
            return start, start
        last = sum(map(operator.mul, self.shape, self.strides)) - sum(self.strides)
        return start, start + (last + 1) * itemsize

    def is_aligned(self, elements: int) -> bool:
        """Whether its last axis is contiguous and each run along it starts at a multiple of `elements`."""
        outer = zip(self.shape[:-1], self.strides[:-1], strict=True)
        return (
            (self.rank == 0 or self.strides[-1] == 1 or self.shape[-1] <= 1)
            and self.offset % elements == 0
            and all(stride % elements == 0 for size, stride in outer if size > 1)
        )

    def strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
        """Any view that starts `skip` elements further on. Raises ValueError if it leaves the storage."""
        shape, strides = _checked_shape(shape), tuple(map(operator.index, strides))
        view = Tensor(self.storage, self.dtype, shape, strides, self.offset + operator.index(skip))
        if len(shape) != len(strides) or min((view.offset, *strides)) < 0:
            raise ValueError(f"no view has shape {list(shape)} and strides {list(strides)}")
        is_empty = 0 in shape
        if not is_empty and view.extent[1] > self.storage.size:
            raise ValueError(f"a view of shape {list(shape)} reaches past its tensor")
        if not is_empty and max((0, *strides)) <= MAX_ELEMENTS:
            return view
        # A stride or offset that reaches no element is never used, but must still fit a shader's parameters.
        bounded = tuple(min(stride, MAX_ELEMENTS) for stride in strides)
        return Tensor(self.storage, self.dtype, shape, bounded, self.offset if is_empty else view.offset)

    def permute(self, order: Sequence[int]) -> Tensor:
        rank = len(self.shape)
        axes, in_order = [axis + rank if axis < 0 else axis for axis in order], list(range(rank))
        if axes == in_order:
            return self
        if sorted(axes) != in_order:
            raise ValueError(f"{list(order)} is not an order of {rank} axes")
        shape, strides = tuple([self.shape[axis] for axis in axes]), tuple([self.strides[axis] for axis in axes])
        return Tensor(self.storage, self.dtype, shape, strides, self.offset)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> Tensor:
        if start < 0 or (length and start + (length - 1) * step >= self.shape[axis]):
            raise ValueError(f"{length} items from {start} do not fit an axis of {self.shape[axis]}")
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step if length > 1 else strides[axis]
        return self.strided(shape, strides, start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        added = len(shape) - self.rank
        if added < 0 or any(old not in (1, new) for old, new in zip(self.shape, shape[added:], strict=True)):
            raise ValueError(f"{list(self.shape)} does not broadcast to {list(shape)}")
        kept = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.strided(shape, [0] * added + kept)

    def try_reshape(self, shape: Sequence[int]) -> Tensor | None:
        """A view of this shape, or None if the strides allow none. `Call.reshape` copies in that case."""
        if math.prod(shape) != math.prod(self.shape) or min((0, *shape)) < 0:
            raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        if self.is_dense:
            return Tensor(self.storage, self.dtype, tuple(shape), dense_strides(shape), self.offset)
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        strides, left, step = [], 1, 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = sizes.pop(), steps.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return Tensor(self.storage, self.dtype, tuple(shape), tuple(reversed(strides)), self.offset)


def merge_axes(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """The fewest axes that walk several tensors of one shape in the same order."""
    sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if sizes and all(new[-1] == old[axis] * size for new, old in zip(merged, strides, strict=True)):
            size *= sizes.pop()
            for new in merged:
                new.pop()
        sizes.append(size)
        for new, old in zip(merged, strides, strict=True):
            new.append(old[axis])
    return sizes, merged
