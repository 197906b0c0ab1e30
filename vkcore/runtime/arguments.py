"""Checks a call's arguments against the signature, and builds its results."""

from __future__ import annotations

import collections
import contextlib
import functools
import keyword
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import dtype_name, from_torch, to_torch
from vkcore.program.dtypes import NAMES, NUMPY
from vkcore.program.graph import Dim, Value
from vkcore.program.signature import Signature, Tree
from vkcore.runtime.memory.device_tensor import DeviceTensor


class Record(collections.OrderedDict):
    """Stands in for a result whose class is not imported: its fields by name, attribute or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return tuple(self.values())[key] if isinstance(key, int | slice) else super().__getitem__(key)


def is_torch_tensor(item: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def bind(
    signature: Signature,
    inputs: list[Value],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
) -> tuple[dict[Value, Any], list[Any]]:
    """The inputs and dynamic sizes as arrays and scalars, and the caller's own objects for the inputs.

    `sizes` has the buffers' dynamic sizes by name. Without it they take their defaults.
    """
    parameters = signature.parameters
    given = dict(zip(signature.positions, args, strict=False))
    if len(args) > len(signature.positions) or given.keys() & kwargs or given.keys() | kwargs != set(parameters.keys):
        got = ", ".join([f"{len(args)} positional", *kwargs])
        raise VkcoreError(
            f"The model takes {len(parameters.keys)} arguments ({', '.join(map(str, parameters.keys))}); got {got}."
        )
    given.update(kwargs)
    leaves: list[tuple[str, Any]] = []
    for name, tree in zip(parameters.keys, parameters.children, strict=True):
        _flatten(tree, given[name], name, leaves)
    host = {value: _convert(value, item, name) for value, (name, item) in zip(inputs, leaves, strict=True)}

    sources: dict[int, str] = {}  # for each symbol that has its value, where that came from
    for name, number, default in signature.buffer_sizes:
        host[signature.symbols[number].value], sources[number] = sizes[name] if sizes else default, f"the size {name}"
    for index, axis, number, scale, offset in signature.bindings:
        name, item, symbol = leaves[index][0], host[inputs[index]], signature.symbols[number]
        size, what = (item, name) if axis < 0 else (item.shape[axis], f"{name}.shape[{axis}]")
        if number in sources:
            if size != (expected := scale * host[symbol.value] + offset):
                raise VkcoreError(f"{what} is {size}, but must be {expected} to agree with {sources[number]}.")
            continue
        root, rest = divmod(size - offset, scale)
        if rest:
            raise VkcoreError(f"{what} is {size}, but must be {offset} more than a multiple of {scale}.")
        if symbol.low is not None and root < symbol.low:
            raise VkcoreError(
                f"{what} is {size}, below its lower bound of {scale * symbol.low + offset}. Compile with a lower one."
            )
        if symbol.high is not None and root > symbol.high:
            raise VkcoreError(
                f"{what} is {size}, above its upper bound of {scale * symbol.high + offset}. Compile with a higher one."
            )
        host[symbol.value], sources[number] = root, what
    return host, [item for _, item in leaves]


def _flatten(tree: Tree, item: Any, name: str, leaves: list[tuple[str, Any]]) -> None:
    if tree.kind == "leaf":
        leaves.append((name, item))
    elif tree.kind == "literal":
        plain = item.item() if isinstance(item, np.generic) else item
        plain = dtype_name(plain) if type(plain).__module__ == "torch" and not is_torch_tensor(plain) else plain
        if type(plain) is not type(tree.content) or repr(plain) != repr(tree.content):
            raise VkcoreError(f"{name} was fixed at {tree.content!r} when the model was compiled; got {item!r:.60}.")
    elif tree.kind in ("dict", "record"):
        fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {}) if tree.kind == "record" else None
        if (
            fields is None
            or not set(tree.keys) <= set(fields)
            or (tree.kind == "dict" and len(fields) != len(tree.keys))
        ):
            raise VkcoreError(f"{name} must be a {tree.content or 'dict'} with the keys {list(tree.keys)}.")
        for key, child in zip(tree.keys, tree.children, strict=True):
            _flatten(child, fields[key], f"{name}[{key!r}]", leaves)
    elif isinstance(item, tuple | list) and len(item) == len(tree.children):
        for index, child in enumerate(tree.children):
            _flatten(child, item[index], f"{name}[{index}]", leaves)
    else:
        raise VkcoreError(f"{name} must be a {tree.kind} of {len(tree.children)} items.")


def _convert(value: Value, item: Any, name: str) -> Any:
    if value.is_scalar:
        kinds = {"int": (int, np.integer), "float": (float, np.floating), "bool": (bool, np.bool_)}[value.dtype]
        if not isinstance(item, kinds) or (value.dtype == "int" and isinstance(item, bool)):
            raise VkcoreError(f"{name} must be a Python {value.dtype}, not a {type(item).__name__}.")
        number = kinds[0](item)
        if value.dtype == "int" and not -(2**63) <= number < 2**63:
            raise VkcoreError(f"{name} does not fit in 64 bits. Pass a smaller integer.")
        return number
    if type(item) is not np.ndarray and not isinstance(item, DeviceTensor):
        item = _array(item, name, value.dtype)
    if item.dtype != NUMPY[value.dtype]:
        raise VkcoreError(f"{name} has dtype {item.dtype}, but the model was compiled for {value.dtype}. Convert it.")
    if item.shape != value.shape:
        if len(item.shape) != value.rank:
            raise VkcoreError(
                f"{name} has rank {len(item.shape)}, but must have rank {value.rank}: shape {list(value.shape)}."
            )
        if any(not isinstance(dim, Dim) and dim != size for dim, size in zip(value.shape, item.shape, strict=True)):
            raise VkcoreError(
                f"{name} has shape {list(item.shape)}, but the model was compiled for {list(value.shape)}. "
                "Compile with dynamic_shapes to allow other sizes."
            )
    return item


def _array(item: Any, name: str, dtype: str = "") -> np.ndarray:
    if is_torch_tensor(item):
        try:
            return from_torch(item)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise VkcoreError(f"{name} must be a dense {dtype and f'{dtype} '}tensor that holds data.") from error
    if not isinstance(item, np.ndarray | np.generic):
        raise VkcoreError(f"{name} must be a torch tensor or a NumPy array, not a {type(item).__name__}.")
    if getattr(item, "mask", None) is not None and np.ma.is_masked(item):
        raise VkcoreError(f"{name} has masked elements, which the model would read. Pass {name}.filled(VALUE).")
    return np.asarray(item)


def as_array(item: Any) -> np.ndarray:
    """A tensor or array of any dtype that a program can hold, as an array that shares its memory."""
    array = _array(item, "The argument")
    try:
        NAMES[array.dtype]
    except KeyError:
        raise VkcoreError(f"No model takes the dtype {array.dtype}. Convert the array.") from None
    return array


def fit_buffer(item: Any, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray | DeviceTensor:
    """`item` as the next value of a buffer. One that is stored as halves takes float32 too, as its module had it."""
    content = item if isinstance(item, DeviceTensor) else _array(item, f"The value for {name}", dtype)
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
    # A file names no import path, but a class that the process has registered with PyTorch can be had by name.
    for kind in getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", ()):
        if getattr(kind, "__name__", None) == tree.content and hasattr(kind, "__dataclass_fields__"):
            with contextlib.suppress(TypeError, ValueError):
                return kind(**fields)
    return Record(fields)


@functools.lru_cache(maxsize=256)
def _namedtuple(name: str, fields: tuple[Any, ...]) -> Any:
    safe_name = name if name.isidentifier() and not keyword.iskeyword(name) else "Result"
    return collections.namedtuple(safe_name, map(str, fields), rename=True)
