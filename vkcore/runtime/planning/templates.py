"""What an op implementation built, with numbers in place of its storages, so that the next layer can use it again."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.graph import Node

# All that a kernel can see of a tensor: dtype, shape, strides and offset, and its storage's size, kind and origin.
Layout = tuple[str, tuple[int, ...], tuple[int, ...], int, int, str, bool]
Address = tuple[int, int]  # the number of a storage, and an offset into it in bytes


def layout_of(tensor: Tensor) -> Layout:
    storage = tensor.storage
    return tensor.dtype, tensor.shape, tensor.strides, tensor.offset, storage.size, storage.kind, storage.copies_weight


class DispatchTemplate:
    """A dispatch in the form that scheduling and recording need. `numbers` gives each of its storages a number."""

    __slots__ = ("activations", "addresses", "dispatch", "numbers", "push", "reads", "tables", "writes")

    def __init__(self, dispatch: Dispatch, numbers: dict[Storage, int]) -> None:
        self.dispatch, self.numbers = dispatch, numbers
        # No dispatch may write to a weight, so reading one never has to wait.
        self.reads = [numbers[x.storage] for x in dispatch.reads if x.storage.kind != "weight"]
        self.writes = [numbers[x.storage] for x in dispatch.writes if x.storage.kind != "weight"]
        self.activations = [
            numbers[x.storage] for x in (*dispatch.reads, *dispatch.writes) if x.storage.kind == "arena"
        ]
        # The push constants after the header. `addresses` and `tables` give the positions that are left at 0.
        self.push: list[Any] = []
        self.addresses: list[tuple[int, int, int]] = []
        self.tables: list[tuple[int, bytes | list[Address]]] = []
        for position, name in enumerate(dispatch.shader.interface.params):
            item = dispatch.params[name]
            if isinstance(item, Tensor):
                self.addresses.append((position, numbers[item.storage], item.offset * item.itemsize))
                item = 0
            elif isinstance(item, (list, tuple)):
                self.tables.append((position, _table(item, numbers)))
                item = 0
            self.push.append(0 if item is None else item)


def _table(items: Sequence[Any], numbers: dict[Storage, int]) -> bytes | list[Address]:
    if any(isinstance(item, Tensor) for item in items):
        return [(numbers[x.storage], x.offset * x.itemsize) for x in items]
    return struct.pack(f"<{len(items)}I", *[int(item) & 0xFFFFFFFF for item in items])


class Step(NamedTuple):
    """One dispatch of a plan: a template, with the storages that its numbers stand for here."""

    template: DispatchTemplate
    storages: list[Storage]
    node: Node | None

    @property
    def dispatch(self) -> Dispatch:
        """The template's dispatch. Its tensors are those of the first node that it was built for."""
        return self.template.dispatch

    @property
    def reads(self) -> list[Tensor]:
        return self._own(self.dispatch.reads)

    @property
    def writes(self) -> list[Tensor]:
        return self._own(self.dispatch.writes)

    def _own(self, tensors: list[Tensor]) -> list[Tensor]:
        return [replace(x, storage=self.storages[self.template.numbers[x.storage]]) for x in tensors]


class Template:
    """The dispatches and results of one node. Storages are numbered: first its arguments', then its `own`."""

    __slots__ = ("dispatches", "last_uses", "own", "results")

    def __init__(
        self,
        arguments: list[Storage],
        dispatches: list[Dispatch],
        results: Iterable[Tensor] = (),
        last_uses: dict[Storage, bool] | None = None,
    ) -> None:
        results = list(results)
        numbers = {storage: arguments.index(storage) for storage in arguments}
        tensors = [x for item in dispatches for x in (*item.reads, *item.writes, *item.params.values())]
        met = dict.fromkeys([x.storage for x in (*tensors, *results) if isinstance(x, Tensor)])
        self.own = [storage for storage in met if storage not in numbers]
        numbers.update(zip(self.own, range(len(arguments), len(arguments) + len(self.own)), strict=True))
        self.dispatches = [DispatchTemplate(dispatch, numbers) for dispatch in dispatches]
        self.results = [(layout_of(x), numbers[x.storage]) for x in results]
        # Where the kernel asked to overwrite an argument, the template holds only for the same answer.
        self.last_uses = [(numbers[storage], answer) for storage, answer in last_uses.items()] if last_uses else []
