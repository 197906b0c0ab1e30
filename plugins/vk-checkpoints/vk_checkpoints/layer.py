"""The tensors that a checkpoint holds in place of one float weight."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from vk_checkpoints.errors import damaged

FLOATS = ("float16", "bfloat16", "float32")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")


@dataclass(frozen=True)
class Layer:
    weight: str  # The name that the weight has in an unquantized checkpoint.
    names: dict[str, str]  # The name of each tensor, by its role.


def module_layers(names: Collection[str], marks: Collection[str]) -> Iterator[Layer]:
    """Yields the modules that have a tensor named as one of `marks`. A tensor's role is the last part of its name."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        path, _, role = name.rpartition(".")
        if role != "bias":
            modules[path][role] = name
    for path, roles in modules.items():
        if any(mark in roles for mark in marks):
            yield Layer(f"{path}.weight", roles)


class Tensors:
    """A layer's tensors. Each is checked as it is taken, and `left` has those that never were."""

    def __init__(self, layer: Layer, arrays: dict[str, np.ndarray]) -> None:
        self.layer, self.left = layer, {role: arrays[name] for role, name in layer.names.items()}

    def __contains__(self, role: str) -> bool:
        return role in self.left

    def take(self, role: str, dtypes: Collection[str], shape: Sequence[int | None] | None = None) -> np.ndarray:
        """In `shape`, None stands for any size."""
        if role not in self.left:
            raise damaged(self.layer.weight, f"lacks its {role}")
        array, name = self.left.pop(role), self.layer.names[role]
        if array.dtype.name not in dtypes:
            raise damaged(name, f"is {array.dtype.name}, where {' or '.join(dtypes)} belongs")
        fits = shape is None or (
            len(shape) == array.ndim
            and all(size in (None, real) for size, real in zip(shape, array.shape, strict=True))
        )
        if not (fits and array.size):
            raise damaged(name, f"has the shape {list(array.shape)}, which does not fit the layer's other tensors")
        return array
