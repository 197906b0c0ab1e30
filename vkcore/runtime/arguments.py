"""Checks what a caller hands to a model, and builds a call's results."""

from __future__ import annotations

import collections
import contextlib
import functools
import keyword
import sys
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import to_torch
from vkcore.program.binding import is_torch_tensor, to_array
from vkcore.program.dtypes import NAMES, NUMPY
from vkcore.program.graph import Value
from vkcore.program.signature import Tree
from vkcore.runtime.memory.device_tensor import DeviceTensor


class Record(collections.OrderedDict):
    """Stands in for a result whose class is not imported: its fields by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


def as_array(item: Any) -> np.ndarray:
    """A tensor or array of any dtype that a program can hold, as an array that shares its memory."""
    array = to_array(item, "The argument")
    try:
        NAMES[array.dtype]
    except KeyError:
        raise VkcoreError(f"No model takes the dtype {array.dtype}. Convert the array.") from None
    return array


def fit_buffer(item: Any, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray | DeviceTensor:
    """`item` as the next value of a buffer. One that is stored as halves takes float32 too, as its module had it."""
    content = item if isinstance(item, DeviceTensor) else to_array(item, f"The value for {name}", dtype)
    is_narrowed = (content.dtype, dtype) == (np.float32, "float16")
    if content.shape != shape or (content.dtype != NUMPY[dtype] and not is_narrowed):
        raise VkcoreError(
            f"Buffer {name} is {dtype}{list(shape)}, and cannot be set to {content.dtype}{list(content.shape)}. "
            "Convert or reshape the value."
        )
    if not is_narrowed:
        return content
    try:
        with np.errstate(over="raise", under="ignore"):
            return (content.numpy() if isinstance(content, DeviceTensor) else content).astype(np.float16)
    except FloatingPointError:
        raise VkcoreError(f"Buffer {name} is stored as halves, which end at 65,504. Compile it as fp32.") from None


def check_device(tensor: DeviceTensor, device: Any, name: str) -> None:
    home = tensor._memory.device
    if home.is_lost:
        raise VkcoreError(f"{name} was on a device that has been lost. Make the tensor again.")
    if home is not device:
        raise VkcoreError(
            f"{name} is on device {home.physical.index} ({home.physical.name}), but the model is on device "
            f"{device.physical.index} ({device.physical.name}). Copy it there with model.to_device."
        )


def check_writable(inputs: list[Value], host: Mapping[Value, Any], mutated: list[int]) -> None:
    """The graph was traced for inputs that share no memory, which matters once one of them is written."""
    for target in (inputs[index] for index in mutated):
        array = host[target]
        if isinstance(array, np.ndarray):
            repeats = any(size > 1 and not stride for size, stride in zip(array.shape, array.strides, strict=True))
            if not array.flags.writeable or (repeats and array.size):
                raise VkcoreError(
                    f"The model writes to its input {target.name}, which is read-only or broadcast. Pass a copy."
                )
        for other in inputs:
            if other is not target and not other.is_scalar and _overlap(array, host[other]):
                raise VkcoreError(
                    f"The model writes to its input {target.name}, which shares memory with {other.name}. Pass a copy."
                )


def _overlap(one: Any, other: Any) -> bool:
    return (
        np.shares_memory(one, other) if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) else one is other
    )


def write_back(given: Any, array: np.ndarray, content: np.ndarray) -> None:
    """Update a mutated input. `array` is only a copy of a tensor that is on another device, or lazily conjugated."""
    array[...] = content
    if is_torch_tensor(given):
        if not given.is_cpu or given.is_conj() or given.is_neg():
            given.data.copy_(to_torch(content))
        sys.modules["torch"].autograd.graph.increment_version(given)


def assemble(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    if tree.kind == "literal":
        return tree.content
    items = [assemble(child, leaves) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(items) if tree.kind == "tuple" else items
    if tree.kind == "dict":
        return dict(zip(tree.keys, items, strict=True))
    if tree.kind == "namedtuple":
        return _namedtuple(str(tree.content), tree.keys)(*items)
    fields = dict(zip(tree.keys, items, strict=True))
    if tree.kind == "object":
        return SimpleNamespace(**{str(key): item for key, item in fields.items()})
    name, *absent = tree.content if isinstance(tree.content, tuple) and tree.content else (tree.content,)
    # A file names no import path, but a class that the process has registered with PyTorch can be had by name.
    for kind in getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", ()):
        if getattr(kind, "__name__", None) == name and hasattr(kind, "__dataclass_fields__"):
            with contextlib.suppress(TypeError, ValueError):
                return kind(**fields)
    record = Record(fields)
    vars(record).update({field: None for field in map(str, absent) if not hasattr(Record, field)})
    return record


@functools.lru_cache(maxsize=256)
def _namedtuple(name: str, fields: tuple[Any, ...]) -> Any:
    safe_name = name if name.isidentifier() and not keyword.iskeyword(name) else "Result"
    return collections.namedtuple(safe_name, map(str, fields), rename=True)
