"""Lets `forward` return objects of classes that export does not know, such as a cache, by listing their attributes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from vkcore.compiler.capture.exported import SYMBOLIC

_PLAIN = (bool, int, float, str, type(None))


class Opened:
    """Stands in for such an object. `kind` is the kind of Tree that describes it, and `name` is its class's."""

    def __init__(self, kind: str, name: str, fields: dict[Any, Any]) -> None:
        self._kind, self._name, self._fields = kind, name, fields

    def __getattr__(self, name: str) -> Any:
        """The model's forward hooks get this in place of the object."""
        if name not in vars(self).get("_fields", ()):
            raise AttributeError(name)
        return self._fields[name]

    def __getitem__(self, key: Any) -> Any:
        return self._fields[key]


pytree.register_pytree_node(
    Opened,
    lambda item: (list(item._fields.values()), (item._kind, item._name, tuple(item._fields))),
    lambda children, context: Opened(context[0], context[1], dict(zip(context[2], children, strict=True))),
)


def with_opened_result(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return opened(forward(*args, **kwargs))


def opened(result: Any, within: tuple[int, ...] = ()) -> Any:
    """`result` with an Opened for each object of an unknown class. `within` has the ids of those around it."""
    leaves, nesting = pytree.tree_flatten(result)
    new = [leaf if _is_known(leaf) else _open(leaf, within) for leaf in leaves]
    return result if all(a is b for a, b in zip(leaves, new, strict=True)) else pytree.tree_unflatten(new, nesting)


def _is_known(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, *SYMBOLIC)) or type(leaf) in _PLAIN


def _open(item: Any, within: tuple[int, ...]) -> Any:
    fields = {name: opened(field, (*within, id(item))) for name, field in fields_of(item, within).items()}
    return Opened("record" if isinstance(item, Mapping) else "object", type(item).__name__, fields) if fields else item


def fields_of(item: Any, within: tuple[int, ...] = ()) -> dict[Any, Any]:
    """What a program can return of an object: not its private attributes, modules, classes, or references back."""
    if id(item) in within or callable(item) or isinstance(item, type(torch)):
        return {}
    if isinstance(item, Mapping):
        fields = dict(item)
    else:
        slots = [field.name for field in dataclasses.fields(item)] if dataclasses.is_dataclass(item) else []
        names = [name for name in (*slots, *getattr(item, "__dict__", ())) if not name.startswith("_")]
        fields = {name: getattr(item, name, None) for name in names}
    inner = (*within, id(item))
    return {
        name: field
        for name, field in fields.items()
        if all(_is_known(leaf) or fields_of(leaf, inner) for leaf in pytree.tree_leaves(field))
    }
