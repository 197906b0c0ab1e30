"""Checks the sample arguments that a pass wants a graph to be run on, and turns them into the graph's inputs."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from vkcore.errors import VkcoreError
from vkcore.program.binding import bind
from vkcore.program.contents import CompiledMethod
from vkcore.program.graph import Dim, Value

_USAGE = "a list with the arguments of each call, as in [(x1,), (x2,)]"


def bind_samples(method: CompiledMethod, names: Collection[str], samples: Any, label: str) -> list[dict[Value, Any]]:
    """For each call of `method`, what its inputs, sizes and mutable buffers start as. `names` lists all the methods."""
    if isinstance(samples, Mapping) and (len(names) > 1 or method.name in samples):
        if not samples or samples.keys() - set(names):
            raise VkcoreError(f"{label} must name some of the methods {list(names)}, and not {list(samples)}.")
        if method.name not in samples:
            return []
        samples, label = samples[method.name], f"{label}[{method.name!r}]"
    elif len(names) > 1:
        raise VkcoreError(f"With several methods, {label} takes a dict that gives each method's name {_USAGE}.")
    if not isinstance(samples, Iterable) or isinstance(samples, str | bytes | Mapping | torch.Tensor | np.ndarray):
        raise VkcoreError(f"{label} must be {_USAGE}, not a {type(samples).__name__}.")
    buffers = [value for value in method.graph.values() if value.mutable and value.data is not None]
    calls = []
    for index, sample in enumerate(samples):
        try:
            calls += [_bind_call(method, buffers, *call) for call in _calls(method, sample)]
        except VkcoreError as error:
            raise VkcoreError(f"{label}[{index}] does not fit the model. {error}") from None
    if not calls:
        raise VkcoreError(f"{label} is empty. Give {_USAGE}.")
    return calls


def _calls(method: CompiledMethod, sample: Any) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """The positional and named arguments of each call. A batch that is larger than the compiled one makes several."""
    if not isinstance(sample, tuple | list | Mapping):
        raise VkcoreError(f"It is a {type(sample).__name__}. Give a tuple of arguments, or a dict of them by name.")
    items: dict[Any, Any] = dict(sample) if isinstance(sample, Mapping) else dict(enumerate(sample))
    fixed = _fixed_batches(method)
    larger = {
        key: (len(item), fixed[key])
        for key, item in items.items()
        if key in fixed and isinstance(item, torch.Tensor | np.ndarray) and item.ndim and len(item) > fixed[key]
    }
    parts = [items]
    if len(set(larger.values())) == 1:
        total, size = next(iter(larger.values()))
        starts = [min(start, total - size) for start in range(0, total, size)]
        parts = [items | {key: items[key][start : start + size] for key in larger} for start in starts]
    return (((), part) if isinstance(sample, Mapping) else (tuple(part.values()), {}) for part in parts)


def _fixed_batches(method: CompiledMethod) -> dict[Any, int]:
    """The first size of each tensor parameter that has a fixed one, by name and by position."""
    parameters, sizes, first = method.signature.parameters, {}, 0
    for name, tree in zip(parameters.keys, parameters.children, strict=True):
        shape = method.graph.inputs[first].shape if tree.kind == "leaf" else ()
        if len(shape) > 1 and isinstance(shape[0], int) and shape[0]:
            sizes[name] = shape[0]
        first += tree.count_leaves()
    return sizes | {at: sizes[name] for at, name in enumerate(method.signature.positions) if name in sizes}


def _bind_call(
    method: CompiledMethod, buffers: list[Value], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[Value, Any]:
    signature, sizes = method.signature, {}
    for name, number, default in signature.buffer_sizes:
        sizes[name] = size = default if name in signature.parameters.keys else kwargs.pop(name, default)
        _, low, high = signature.symbols[number]
        if type(size) is not int or not (low or 0) <= size <= (size if high is None else high):
            raise VkcoreError(f"The size {name} must be an integer within the bounds of its Dim, not {size!r}.")
    given = bind(signature, method.graph.inputs, args, kwargs, sizes)[0]
    for buffer in buffers:
        if any(isinstance(dim, Dim) for dim in buffer.shape):
            shape = [sizes[dim] if isinstance(dim, str) else dim for dim in signature.shape_by_name(buffer)]
            given[buffer] = np.broadcast_to(np.zeros((), buffer.data.dtype), shape)  # type: ignore[union-attr]
    return given
