"""Undoes what `forward` does to a module's attributes while it is traced, and finds state that export misses."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from vkcore.compiler.capture.assigned_buffers import can_replace
from vkcore.compiler.capture.exported import inputs_of, stored_tensors
from vkcore.errors import VkcoreError

_REGISTERED = ("_modules", "_parameters", "_buffers")
_PLAIN = (bool, int, float, str, type(None))
_HOOKS_AND_FLAGS = vars(torch.nn.Module()).keys() - {*_REGISTERED}


def _contents(item: Any) -> Any:
    """The container that holds `item`'s parts, if it is data that a model could keep its state in."""
    if isinstance(item, dict | list | tuple | set | deque):
        return item
    package = str(type(item).__module__).partition(".")[0]
    is_foreign = package == "torch" or (package in sys.stdlib_module_names and package != "__main__")
    if isinstance(item, torch.nn.Module | SimpleNamespace) or not (is_foreign or isinstance(item, torch.Tensor | type)):
        return getattr(item, "__dict__", None)
    return None


def _walk(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every container, tensor and plain value that the model holds, with its path."""
    pending: deque[tuple[str, Any]] = deque([("self", model)])
    seen = set()
    while pending:
        path, item = pending.popleft()
        if isinstance(item, (torch.Tensor, *_PLAIN)):
            yield path, item
        elif (contents := _contents(item)) is not None and id(contents) not in seen:
            seen.add(id(contents))
            yield path, contents
            if contents is item and not isinstance(item, set):
                pairs = dict.items(item) if isinstance(item, dict) else enumerate(item)
                pending += [(f"{path}[{key!r}]", part) for key, part in pairs]
            elif contents is not item:
                pending += [(f"{path}.{name}", part) for name, part in _attributes(item)]


def _attributes(item: Any) -> Iterator[tuple[str, Any]]:
    is_module = isinstance(item, torch.nn.Module)
    for name, part in list(vars(item).items()):
        if is_module and name in _REGISTERED:
            yield from part.items()
        elif not (is_module and name in _HOOKS_AND_FLAGS):
            yield name, part


class Snapshot:
    """The present contents of every dict, list and set that a model holds, its attributes among them."""

    def __init__(self, model: torch.nn.Module) -> None:
        containers = [item for _, item in _walk(model) if isinstance(item, dict | list | set | deque)]
        for module in model.modules():
            containers += [part for part in vars(module).values() if isinstance(part, dict | set)]
        self._saved = [(container, _parts(container) if container else []) for container in containers]

    def restore(self) -> None:
        for container, parts in self._saved:
            if (container or parts) and list(map(id, _parts(container))) != list(map(id, parts)):
                container.clear()
                if isinstance(container, dict):
                    for key, part in zip(parts[::2], parts[1::2], strict=True):
                        container[key] = part
                elif isinstance(container, set):
                    container.update(parts)
                else:
                    container.extend(parts)


@contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Takes back what `forward` stores in the model while it is traced, since those tensors have no data."""
    snapshot = Snapshot(model)
    try:
        yield
    finally:
        snapshot.restore()


def _parts(container: Any) -> list[Any]:
    return list(chain.from_iterable(dict.items(container)) if isinstance(container, dict) else container)


def held_values(model: torch.nn.Module) -> dict[str, Any]:
    """The tensors, numbers and strings that the model holds, by path."""
    return {path: item for path, item in _walk(model) if isinstance(item, (torch.Tensor, *_PLAIN))}


def held_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {path: item for path, item in _walk(model) if isinstance(item, torch.Tensor)}


@contextmanager
def assignments(model: torch.nn.Module) -> Iterator[dict[str, Any]]:
    """Collects, by path, each tensor or value that `forward` replaces. Export undoes that before it returns."""
    before: dict[str, Any] = {}
    changes: dict[str, Any] = {}

    def compare(*_: Any) -> None:
        after = held_values(model)
        for name, buffer in model._buffers.items():
            # Export would write such a buffer's value over one of the inputs.
            if buffer is not None and before.get(f"self.{name}") is None:
                raise VkcoreError(f"forward creates the buffer {name}. Call the module once before compiling it.")
        for path, old in before.items():
            new = after.get(path)
            if new is not old and not (isinstance(new, _PLAIN) and isinstance(old, _PLAIN) and new == old):
                changes[path] = new

    with (
        model.register_forward_pre_hook(lambda *_: before.update(held_values(model)), prepend=True),
        model.register_forward_hook(compare),
    ):
        yield changes


def missed_state(
    model: torch.nn.Module, exported: ExportedProgram, changes: dict[str, Any]
) -> tuple[list[tuple[torch.nn.Module, str]], list[str]]:
    """The plain attributes that carry a tensor from call to call, and the paths of other values that may do so.

    Export takes both kinds for constants. The caller can make buffers of the first kind.
    """
    tensors = held_tensors(model)
    stored, inputs = stored_tensors(exported), inputs_of(exported)
    used = [stored.get(spec.target) for node, spec in inputs if node.users and spec.kind != InputKind.PARAMETER]
    read = set(map(_place, filter(_is_dense, used)))
    modules = {f"self.{name}".rstrip("."): module for name, module in model.named_modules(remove_duplicate=False)}
    carried = []
    for path, new in changes.items():
        if not _is_dense(old := tensors.get(path)) or _place(old) not in read:
            continue
        assert old is not None
        owner, _, name = path.rpartition(".")
        if not can_replace(old, new):
            raise VkcoreError(
                f"forward reads {path}, and replaces it with something of another shape or dtype. State must keep "
                "both from call to call: give it its full size and final dtype from the start."
            )
        if owner not in modules or not hasattr(modules[owner], name):
            raise VkcoreError(
                f"forward reads and replaces {path}, which a program cannot keep between calls. Make it a buffer."
            )
        if name in vars(modules[owner]):
            carried.append((modules[owner], name))
    return carried, [path for path in changes if path not in tensors]


def _is_dense(item: Any) -> bool:
    return type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
