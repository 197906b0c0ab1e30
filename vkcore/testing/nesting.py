"""Walks two nested results together, and fails where their containers differ."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch.utils import _pytree as pytree

from vkcore.compiler.capture.objects import fields_of
from vkcore.runtime.arguments import Record


def paired_leaves(actual: Any, expected: Any, path: str = "result") -> Iterator[tuple[str, Any, Any]]:
    """Yield (path, actual leaf, expected leaf) for each leaf.

    A program's file names no Python class, so a loaded model may return a stand-in for the class that eager returns.
    Named tuples therefore match by their fields, and a Record matches any class that has the same fields. So does
    a SimpleNamespace, for the attributes that a program can return.
    """
    if isinstance(actual, SimpleNamespace):
        fields = fields_of(expected)
        assert fields, f"{path} is an object, but should be a {_described(expected)}"
        actual, expected = vars(actual), fields
    (our_kind, ours), (their_kind, theirs) = _opened(actual), _opened(expected)
    if isinstance(actual, Record) and their_kind not in ("leaf", "tuple", "list", "named tuple"):
        our_kind = their_kind
    assert our_kind == their_kind, f"{path} is a {_described(actual)}, but should be a {_described(expected)}"
    is_ordered = their_kind == "named tuple"
    same_keys = list(ours) == list(theirs) if is_ordered else ours.keys() == theirs.keys()
    assert same_keys, f"{path} has the items {list(ours)}, but should have {list(theirs)}"
    if their_kind == "leaf":
        yield path, actual, expected
    for key, item in theirs.items():
        yield from paired_leaves(ours[key], item, f"{path}[{key!r}]")


def _described(item: Any) -> str:
    return "named tuple" if _opened(item)[0] == "named tuple" else type(item).__name__


def _opened(item: Any) -> tuple[str, dict[Any, Any]]:
    """The kind of container that `item` is, and its items by key."""
    if isinstance(item, Mapping):
        return "mapping", dict(item.items())
    if isinstance(item, tuple) and (fields := getattr(item, "_fields", None) or getattr(item, "__match_args__", None)):
        return "named tuple", dict(zip(fields, item, strict=True))
    if isinstance(item, tuple | list):
        return "tuple" if isinstance(item, tuple) else "list", dict(enumerate(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        # Export leaves out the fields that are None.
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return "dataclass", {name: value for name, value in fields.items() if value is not None}
    if type(item) in pytree.SUPPORTED_NODES:
        children, keys = pytree.SUPPORTED_NODES[type(item)].flatten_fn(item)
        has_keys = isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str) for key in keys)
        return type(item).__name__, dict(zip(keys if has_keys else range(len(children)), children, strict=True))
    return "leaf", {}
