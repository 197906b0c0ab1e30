"""Sliding windows over one to three spatial axes, and the arguments of geometry.glsl."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from vkcore.plugin import Part

_MAX_REACH = 2**31 - 1  # The shaders hold positions in 32 bits.


def per_axis(name: str, values: Sequence[int] | int, axes: int, least: int) -> tuple[int, ...]:
    """One integer for each axis, from an argument that has either that or a single integer for all axes."""
    given = tuple(values) if isinstance(values, Sequence) else (values,)
    if len(given) not in (1, axes) or not all(isinstance(n, int) and least <= n <= _MAX_REACH for n in given):
        raise ValueError(f"{name} {list(given)} is not {axes} integers from {least} to {_MAX_REACH}")
    return given * (axes // len(given))


def three(name: str, values: Sequence[float], missing: float) -> dict[str, float]:
    """The shader arguments `name_0` to `name_2`. `values` fill the last of them, and the others are `missing`."""
    return {f"{name}_{axis}": value for axis, value in enumerate([*[missing] * (3 - len(values)), *values])}


def sizes(source: Sequence[int], result: Sequence[int]) -> Part:
    return Part(params=three("in", source, 1) | three("out", result, 1), constants={"AXES": len(source)})


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class Window(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @staticmethod
    def of(
        axes: int, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
    ) -> Window:
        return Window(
            per_axis("kernel size", kernel, axes, 1),
            per_axis("stride", stride, axes, 1),
            per_axis("padding", padding, axes, 0),
            per_axis("dilation", dilation, axes, 1),
        )

    def positions(self, source: Sequence[int], ceil_mode: bool = False) -> tuple[int, ...]:
        """How many places the window has along each axis."""
        counts = []
        for size, kernel, stride, padding, dilation in zip(source, *self, strict=True):
            slack = size + 2 * padding - dilation * (kernel - 1) - 1
            count = (slack + (stride - 1) * bool(ceil_mode)) // stride + 1
            count -= bool(ceil_mode) and (count - 1) * stride >= size + padding
            if count < 1 or size + 2 * padding + (stride - 1) * bool(ceil_mode) > _MAX_REACH:
                raise ValueError(f"{self} does not fit an input of size {list(source)}")
            counts.append(count)
        return tuple(counts)

    def spread(self, source: Sequence[int], extra: Sequence[int]) -> tuple[int, ...]:
        """The sizes that a transposed convolution gives."""
        counts = []
        for size, more, kernel, stride, padding, dilation in zip(source, extra, *self, strict=True):
            reach = (size - 1) * stride + dilation * (kernel - 1) + more + 1
            if reach <= 2 * padding or reach > _MAX_REACH or more >= max(stride, dilation):
                raise ValueError(f"{self} with output padding {list(extra)} does not fit a size of {list(source)}")
            counts.append(reach - 2 * padding)
        return tuple(counts)

    def part(self) -> Part:
        constants = three("KERNEL", self.kernel, 1) | three("STRIDE", self.stride, 1)
        return Part(constants=constants | three("PADDING", self.padding, 0) | three("DILATION", self.dilation, 1))
