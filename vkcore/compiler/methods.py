"""Lets `torch.export`, which traces only `forward` with fixed buffers, trace any method, with dynamic buffers too.

The module is wrapped in one whose `forward` calls the method, and takes the dynamic buffers as its first argument.
Once the graph is imported, the wrapper's traces are taken out of it again.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from vkcore.compiler.capture import attributes
from vkcore.compiler.capture.assigned_buffers import can_replace
from vkcore.errors import VkcoreError
from vkcore.program.arrays import dtype_name, from_torch, to_torch
from vkcore.program.contents import DEFAULT_METHOD
from vkcore.program.dtypes import NUMPY
from vkcore.program.graph import Dim, Graph
from vkcore.program.signature import BufferSize, Signature

_INNER, _BUFFERS = "module", "vk_dynamic_buffers"
DynamicBuffers = Mapping[str, Mapping[int, Any]]  # by a buffer's name, the Dim of each of its dynamic axes


@dataclass(frozen=True)
class Example:
    """How one method is called while it is traced."""

    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None
    dynamic_shapes: Any = None


def read_methods(methods: Any) -> dict[str, Example]:
    usage = 'as in methods={"encode": dict(args=(x,))}'
    if not isinstance(methods, Mapping) or not methods:
        raise VkcoreError(f"methods= takes a dict with an entry for each method, {usage}.")
    for name, fields in methods.items():
        is_dict = isinstance(name, str) and isinstance(fields, Mapping)
        if not is_dict or fields.keys() - {"args", "kwargs", "dynamic_shapes"}:
            raise VkcoreError(f"Method {name!r} takes a dict of args, kwargs and dynamic_shapes, {usage}.")
        if not isinstance(fields.get("args", ()), tuple | list):
            raise VkcoreError(f"The args of method {name} must be a tuple of example inputs, {usage}.")
    return {name: Example(**{"args": (), **fields}) for name, fields in methods.items()}


@contextmanager
def attributes_as_buffers(model: Any) -> Iterator[None]:
    """Within the block every tensor attribute is a buffer, so that what one method assigns to it reaches the others."""
    if not isinstance(model, torch.nn.Module):
        yield
        return
    with attributes.restored(model):
        for module in model.modules():
            for name in [name for name, item in vars(module).items() if type(item) is torch.Tensor]:
                module.register_buffer(name, vars(module).pop(name), persistent=False)
        yield


class MethodCall:
    """One method of a model, as the module and example to give to `trace`."""

    def __init__(self, model: Any, name: str, example: Example, dynamic_buffers: DynamicBuffers, is_alone: bool):
        self.module, self.example, self._model, self._dynamic = model, example, model, dynamic_buffers
        if name == DEFAULT_METHOD and is_alone and not dynamic_buffers:
            return
        if not isinstance(model, torch.nn.Module):
            raise VkcoreError(f"methods= and dynamic_buffers= need an nn.Module, not a {type(model).__name__}.")
        signature = _signature_of(model, name)
        self.module = _wrapper(model, name, signature, is_alone)
        if dynamic_buffers:
            first = inspect.Parameter(_BUFFERS, inspect.Parameter.POSITIONAL_ONLY)
            with_buffers = signature.replace(parameters=[first, *signature.parameters.values()])
            self.module = _with_buffers_as_input(self.module, with_buffers, list(dynamic_buffers))
            self.example = self._with_buffers(signature)

    def unwrap(self, graph: Graph, signature: Signature) -> Signature:
        """Give values and nodes the names that they have in the model, and make the dynamic buffers buffers again."""
        if self.module is self._model:
            return signature
        prefix = f"{_INNER}." * (2 if self._dynamic else 1)
        for value in graph.values():
            value.name = value.name.removeprefix(prefix) if value.data is not None else value.name
        for node in graph.nodes:
            node.scope = node.scope.removeprefix(prefix) if node.scope.startswith(prefix) else ""
        return self._restore_buffers(graph, signature) if self._dynamic else signature

    def _with_buffers(self, signature: inspect.Signature) -> Example:
        args, kwargs, shapes = self.example.args or (), self.example.kwargs or {}, self.example.dynamic_shapes
        if not isinstance(args, tuple | list):
            raise VkcoreError("args must be a tuple of example inputs, such as (x,).")
        if not isinstance(self._dynamic, Mapping):
            raise VkcoreError('dynamic_buffers= takes a dict, as in {"cache": {0: torch.export.Dim("context")}}.')
        buffers = [_stand_in(self._model, name, axes) for name, axes in self._dynamic.items()]
        if isinstance(shapes, torch.export.ShapesCollection):
            shapes = shapes.dynamic_shapes(self.module.module, tuple(args), dict(kwargs))
        if shapes is None:
            try:
                given = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise VkcoreError(f"The example does not fit the method's parameters: {error}.") from error
            shapes = torch.utils._pytree.tree_map(lambda _: None, dict(given))
        own = [dict(axes) for axes in self._dynamic.values()]
        if isinstance(shapes, Mapping):
            return Example((buffers, *args), kwargs, {_BUFFERS: own, **shapes})
        return Example((buffers, *args), kwargs, (own, *shapes) if isinstance(shapes, tuple | list) else shapes)

    def _restore_buffers(self, graph: Graph, signature: Signature) -> Signature:
        count, names = len(self._dynamic), list(self._dynamic)
        for value, name in zip(graph.inputs, names, strict=False):
            shape = [dim.example if isinstance(dim, Dim) else dim for dim in value.shape]
            value.name, value.mutable = name, True
            value.data = np.broadcast_to(np.zeros((), NUMPY[value.dtype]), shape)  # type: ignore[arg-type]
        sizes, bindings = {}, []
        for binding in signature.bindings:
            if binding.input >= count:
                bindings.append(binding._replace(input=binding.input - count))
                continue
            name, buffer = self._dynamic[names[binding.input]][binding.axis].__name__, graph.inputs[binding.input]
            sizes[name] = BufferSize(name, binding.symbol, buffer.data.shape[binding.axis])  # type: ignore[union-attr]
        graph.inputs = graph.inputs[count:]
        parameters = signature.parameters
        return replace(
            signature,
            parameters=parameters._replace(children=parameters.children[1:], keys=parameters.keys[1:]),
            positions=signature.positions[1:],
            bindings=tuple(bindings),
            buffer_sizes=tuple(sizes.values()),
        )


def _signature_of(model: torch.nn.Module, name: str) -> inspect.Signature:
    try:
        method = attrgetter(name)(model)
        return inspect.signature(method.forward if isinstance(method, torch.nn.Module) else method)
    except (AttributeError, TypeError, ValueError):
        raise VkcoreError(f"{type(model).__name__} has no method or submodule named {name!r}.") from None


def _holding(inner: torch.nn.Module, forward: Any, signature: inspect.Signature) -> torch.nn.Module:
    """A module that holds `inner`, and whose `forward` appears to have `signature`."""
    itself = inspect.Parameter("vk_wrapper", inspect.Parameter.POSITIONAL_ONLY)
    forward.__signature__ = signature.replace(parameters=[itself, *signature.parameters.values()])
    wrapper = type(type(inner).__name__, (torch.nn.Module,), {"forward": forward})()
    wrapper.add_module(_INNER, inner)
    wrapper.training = inner.training
    return wrapper


def _wrapper(model: torch.nn.Module, name: str, signature: inspect.Signature, is_alone: bool) -> torch.nn.Module:
    def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = wrapper.module
        before = {} if is_alone else attributes.held_tensors(module)
        result = (module if name == DEFAULT_METHOD else attrgetter(name)(module))(*args, **kwargs)
        after = attributes.held_tensors(module) if before else {}
        buffers = {f"self.{path}" for path, _ in module.named_buffers(remove_duplicate=False)}
        # Export would drop the assignment, and the other methods would go on reading the old tensor.
        for path, old in before.items():
            if (new := after.get(path)) is not old and not (path in buffers and can_replace(old, new)):
                raise VkcoreError(
                    f"{name} replaces {path} in a way that methods cannot share. Make it a buffer, and give it its "
                    "full size and final dtype from the start."
                )
        return result

    return _holding(model, forward, signature)


def _with_buffers_as_input(inner: torch.nn.Module, signature: inspect.Signature, names: list[str]) -> torch.nn.Module:
    paths = [f"{_INNER}.{name}" for name in names]

    def forward(wrapper: Any, buffers: list[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        swapped = dict(zip(paths, buffers, strict=True))
        result = torch.func.functional_call(wrapper.module, swapped, args, kwargs)
        for path, buffer in zip(paths, buffers, strict=True):
            if (assigned := swapped[path]) is not buffer:
                if not can_replace(buffer, assigned):
                    raise VkcoreError(f"The model gives {path} another shape or dtype. State must keep both.")
                buffer.copy_(assigned)
        return result

    return _holding(inner, forward, signature)


def _stand_in(model: torch.nn.Module, name: str, axes: Any) -> torch.Tensor:
    """The example for a dynamic buffer. NumPy's zeros take no memory until they are written."""
    try:
        buffer = model.get_buffer(name)
    except AttributeError:
        buffer = None
    if buffer is None:
        raise VkcoreError(f"dynamic_buffers names {name!r}, but the model has no such buffer.")
    is_named = isinstance(axes, Mapping) and all(type(dim) is torch.export.Dim for dim in axes.values())
    if not is_named or not all(axis in range(buffer.ndim) for axis in axes):
        raise VkcoreError(f'dynamic_buffers takes axes of {name} with named Dims, as in {{0: Dim("context")}}.')
    if from_torch(buffer).any():
        raise VkcoreError(f"The dynamic buffer {name} must hold only zeros, since it starts so at every size.")
    return to_torch(np.zeros(buffer.shape, NUMPY[dtype_name(buffer.dtype)]))
