"""Checks a call's arguments against a signature, and matches them to the graph's inputs."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import dtype_name, from_torch
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Dim, Value
from vkcore.program.signature import Signature, Tree


def is_torch_tensor(item: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(item, torch.Tensor)


def bind(
    signature: Signature,
    inputs: list[Value],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    sizes: Mapping[str, int] | None = None,
    own_types: tuple[type, ...] = (),
) -> tuple[dict[Value, Any], list[Any]]:
    """The inputs and dynamic sizes as arrays and scalars, and the caller's own objects for the inputs.

    `sizes` has the buffers' dynamic sizes by name. Without it they take their defaults. Tensors of `own_types`
    are checked like arrays, but not converted.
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
    host = {value: _convert(value, item, name, own_types) for value, (name, item) in zip(inputs, leaves, strict=True)}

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


def _convert(value: Value, item: Any, name: str, own_types: tuple[type, ...]) -> Any:
    if value.is_scalar:
        kinds = {"int": (int, np.integer), "float": (float, np.floating), "bool": (bool, np.bool_)}[value.dtype]
        if not isinstance(item, kinds) or (value.dtype == "int" and isinstance(item, bool)):
            raise VkcoreError(f"{name} must be a Python {value.dtype}, not a {type(item).__name__}.")
        number = kinds[0](item)
        if value.dtype == "int" and not -(2**63) <= number < 2**63:
            raise VkcoreError(f"{name} does not fit in 64 bits. Pass a smaller integer.")
        return number
    if type(item) in (bool, int, float) and not value.shape:
        return _number_as_array(item, name, value.dtype)
    if type(item) is not np.ndarray and not isinstance(item, own_types):
        item = to_array(item, name, value.dtype)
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


def _number_as_array(number: float, name: str, dtype: str) -> np.ndarray:
    """A Python number in place of a 0-dim tensor. It may be rounded to a float dtype, but is never cut or wrapped."""
    kinds = (bool,) if dtype == "bool" else (int,) if "int" in dtype else (int, float)
    if type(number) not in kinds:
        raise VkcoreError(f"{name} is a Python {type(number).__name__}, but the model was compiled for {dtype}.")
    with contextlib.suppress(OverflowError), np.errstate(over="ignore"):
        array = np.array(float(number) if float in kinds else number).astype(NUMPY[dtype])
        if np.isfinite(array) == math.isfinite(number) if float in kinds else array.item() == number:
            return array
    raise VkcoreError(f"{name} does not fit in {dtype}, for which the model was compiled. Pass a smaller number.")


def to_array(item: Any, name: str, dtype: str = "") -> np.ndarray:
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
