"""What an op implementation built, with numbers in place of its storages, so that the next layer can use it again."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from vkcore.kernel.dispatch import Dispatch
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.dtypes import ITEMSIZE
from vkcore.program.graph import Node

# All that a kernel can see of a tensor: dtype, shape, strides and offset, and its storage's size, kind and origin.
Layout = tuple[str, tuple[int, ...], tuple[int, ...], int, int, str, bool]
Address = tuple[int, int]  # the number of a storage, and an offset into it in bytes


def layout_of(tensor: Tensor) -> Layout:
    storage = tensor.storage
    return tensor.dtype, tensor.shape, tensor.strides, tensor.offset, storage.size, storage.kind, storage.copies_weight


class _Numbers(dict[Storage, int]):
    """Numbers storages by their place in `storages`, to which it adds each that is new."""

    def __init__(self, arguments: list[Storage]) -> None:
        super().__init__(zip(arguments, map(arguments.index, arguments), strict=True))
        self.storages = arguments.copy()

    def __missing__(self, storage: Storage) -> int:
        self[storage] = len(self.storages)
        self.storages.append(storage)
        return self[storage]


class DispatchTemplate:
    """A dispatch in the form that scheduling and recording need, with a number for each of its storages.

    A file may hold any number at all. So this raises ValueError for a parameter that does not fit its place.
    """

    __slots__ = ("activations", "addresses", "dispatch", "numbers", "push", "reads", "tables", "writes")

    def __init__(self, dispatch: Dispatch, numbers: _Numbers) -> None:
        self.dispatch, self.numbers = dispatch, numbers
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.activations: list[int] = []
        for tensors, accesses in ((dispatch.reads, self.reads), (dispatch.writes, self.writes)):
            for tensor in tensors:
                number, kind = numbers[tensor.storage], tensor.storage.kind
                if kind != "weight":  # no dispatch may write to a weight, so using one never has to wait
                    accesses.append(number)
                if kind == "arena":
                    self.activations.append(number)
        # The push constants after the header. `addresses` and `tables` give the positions that are left at 0.
        params, interface = dispatch.params, dispatch.shader.interface
        self.push = push = [params[name] for name in interface.params]
        self.addresses: list[tuple[int, int, int]] = []
        self.tables: list[tuple[int, bytes | list[Address]]] = []
        params.clear()  # a plan is kept for long, and every object that it holds slows the garbage collector
        try:
            for position, item in enumerate(push):
                if type(item) is int:
                    continue
                if type(item) is Tensor:
                    self.addresses.append((position, numbers[item.storage], item.offset * ITEMSIZE[item.dtype]))
                elif isinstance(item, (list, tuple)):
                    self.tables.append((position, _table(item, numbers)))
                elif item is not None:
                    continue
                push[position] = 0
            interface.layout.pack(0, 0, 0, *push)
        except struct.error as error:
            raise ValueError(f"a number does not fit shader {dispatch.shader.name}: {error}") from error


def _table(items: Sequence[Any], numbers: _Numbers) -> bytes | list[Address]:
    if Tensor in map(type, items):
        return [(numbers[x.storage], x.offset * x.itemsize) for x in items]
    return struct.pack("<" + "".join(["i" if item < 0 else "I" for item in items]), *items)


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
        numbers = _Numbers(arguments)
        self.dispatches = [DispatchTemplate(dispatch, numbers) for dispatch in dispatches]
        self.results = [(layout_of(x), numbers[x.storage]) for x in results]
        self.own = numbers.storages[len(arguments) :]
        # Where the kernel asked to overwrite an argument, the template holds only for the same answer.
        self.last_uses = [(numbers[storage], answer) for storage, answer in last_uses.items()] if last_uses else []
