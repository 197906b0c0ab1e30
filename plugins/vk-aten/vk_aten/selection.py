"""The elements of a tensor that index tensors choose, for reading or for writing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vk_aten.shapes import Shape, at_least_1d, broadcast, require, with_size, wrap_axis
from vkcore.plugin import Call, Shader, Tensor, Value, walk

LOOKUP = Shader(__file__, "lookup")
_MOST_INDICES = 3  # lookup.comp takes this many index tensors in one dispatch.


class Index(NamedTuple):
    positions: Tensor  # This broadcasts to the selection's shape.
    size: int  # The size of the axis that it indexes.
    stride: int


@dataclass(frozen=True)
class Selection:
    """A tensor of `shape` whose elements are chosen from `source`.

    An element's offset in `source` is the dot product of its position with `strides`, plus each index's value at
    that position times that index's stride.
    """

    source: Tensor
    shape: Shape
    strides: Shape
    indices: tuple[Index, ...]
    index_axes: range  # The axes along which the indices may vary.
    wraps: bool = False  # True if negative indices count from the end.

    @staticmethod
    def by_indices(x: Tensor, indices: Sequence[Tensor | None], wraps: bool = True) -> Selection:
        """`x[indices]`, where None stands for a whole axis."""
        given = {axis: _checked(index) for axis, index in enumerate(indices) if index is not None}
        require(given and len(indices) <= x.rank, f"{len(indices)} indices do not fit a tensor of rank {x.rank}")
        block = broadcast(*(index.shape for index in given.values()))
        kept = [axis for axis in range(x.rank) if axis not in given]
        at = min(given) if max(given) - min(given) < len(given) else 0
        sizes, strides, after = [x.shape[axis] for axis in kept], [x.strides[axis] for axis in kept], len(kept) - at
        spread = {axis: i.strided(i.shape + (1,) * after, i.strides + (0,) * after) for axis, i in given.items()}
        return Selection(
            x,
            (*sizes[:at], *block, *sizes[at:]),
            (*strides[:at], *(0 for _ in block), *strides[at:]),
            tuple(Index(index, x.shape[axis], x.strides[axis]) for axis, index in spread.items()),
            range(at, at + len(block)),
            wraps,
        )

    @staticmethod
    def along_axis(x: Tensor, axis: int, index: Tensor) -> Selection:
        """The elements that `torch.gather` reads and `torch.scatter` writes."""
        x, index, axis = at_least_1d(x), at_least_1d(_checked(index)), wrap_axis(axis, x.rank)
        pairs = zip(with_size(index.shape, axis), with_size(x.shape, axis), strict=False)
        fits = index.rank == x.rank and all(wanted <= size for wanted, size in pairs)
        require(fits, f"an index of shape {list(index.shape)} does not fit {list(x.shape)}")
        indices = (Index(index, x.shape[axis], x.strides[axis]),)
        return Selection(x, index.shape, with_size(x.strides, axis, 0), indices, range(index.rank))

    @property
    def base(self) -> Tensor:
        """The elements that would be selected if every index were 0."""
        return replace(self.source, shape=self.shape, strides=self.strides)

    def read(self, call: Call, target: Tensor) -> Tensor:
        """Copy the selected elements into dense `target`."""
        return self._look_up(call, self.source, self.indices, self.base, target)

    def offsets(self, call: Call) -> Tensor:
        """A vector of the offsets that the indices give, one for each position along `index_axes`. It checks them."""
        shape = tuple(size if axis in self.index_axes else 1 for axis, size in enumerate(self.shape))
        base = replace(self.base, shape=shape)
        return self._look_up(call, None, self.indices, base, call.empty((base.numel,), "int32"))

    def _look_up(self, call: Call, x: Tensor | None, indices: Sequence[Index], base: Tensor, y: Tensor) -> Tensor:
        require(y.numel == base.numel, "its shapes do not fit together")
        while len(indices) > _MOST_INDICES:
            some = indices[:_MOST_INDICES]
            sums = call.empty(broadcast(*(index.positions.shape for index in some)), "int32")
            self._look_up(call, None, some, replace(sums, strides=(0,) * sums.rank), sums)
            span = 1 + sum((index.size - 1) * index.stride for index in some) if self.source.numel else 0
            indices = [Index(sums, span, 1), *indices[_MOST_INDICES:]]
        spread = [index.positions.broadcast_to(base.shape) for index in indices]
        part = walk([base, *spread])
        for number in range(_MOST_INDICES):
            _, size, stride = indices[number] if number < len(indices) else (None, 0, 0)
            part.reads[f"index{number}"] = spread[number] if number < len(indices) else None
            part.params |= {f"size{number}": size, f"stride{number}": stride}
        limit = f" for an axis of {indices[0].size}" if len(self.indices) == 1 else ""
        call.dispatch(
            LOOKUP,
            threads=y.numel,
            reads={"x": x},
            writes={"y": y},
            params={"count": y.numel},
            constants={"WRAPS": self.wraps},
            parts=[part],
            fault=f"index {{}} is out of range{limit}",
        )
        return y


def has_mask(indices: Sequence[Tensor | Value | None]) -> bool:
    return any(index is not None and index.dtype in ("bool", "uint8") for index in indices)


def _checked(index: Tensor) -> Tensor:
    require(index.dtype in ("int64", "int32"), f"indices must be int64 or int32, not {index.dtype}")
    return index
