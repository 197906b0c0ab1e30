"""Decomposes one ATen call, on fake tensors, into a recipe that serves every call with the same kinds of arguments."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from vkcore.compiler.capture.decompositions import Table
from vkcore.compiler.capture.symbolic import symbols_of, tensors_in, twin

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DETACH = torch.ops.aten.detach.default
_RESHAPING_IN_PLACE = ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_")


class Unsupported(Exception):
    """The program does something that only PyTorch's own `run_decompositions` handles."""


@dataclass(frozen=True)
class Ref:
    """A value in a recipe. The call's tensor arguments are numbered first, in order, and the steps follow."""

    number: int


class Step(NamedTuple):
    target: Any  # an op, `operator.getitem`, or a constant tensor
    args: Any
    kwargs: Any
    value: Any  # the fake result


class Recipe(NamedTuple):
    steps: list[Step]
    result: Any  # a Ref, or a list of them
    bases: dict[Ref, int]  # for each result that shares an argument's memory, that argument's number


@cache
def out_of_place(op: Any) -> Any:
    """The op that returns what `op` would write into its first argument."""
    namespace, name = op.namespace, op.overloadpacket.__name__
    written = [argument for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]
    is_plain = torch.Tag.inplace_view not in op.tags or name in _RESHAPING_IN_PLACE
    if namespace == "aten" and name.endswith("_") and is_plain and written == op._schema.arguments[:1]:
        packet = getattr(torch.ops.aten, "__" + name[3:] if name.startswith("__i") else name[:-1], None)
        for overload in packet.overloads() if packet else ():
            other = getattr(packet, overload)
            if _signature(other) == _signature(op) and not other._schema.is_mutable:
                return other
    raise Unsupported(f"{op} writes to its arguments")


def _signature(op: Any) -> list[Any]:
    return [(str(item.type), item.default_value, item.kwarg_only and item.name) for item in op._schema.arguments]


@cache
def is_always_expanded(op: Any) -> bool:
    """Whether `op` may return a view or write, so that PyTorch decomposes it whatever the table says."""
    may_alias = any(item.alias_info for item in op._schema.arguments) or torch.Tag.maybe_aliasing_or_mutating in op.tags
    # This op updates running statistics although its schema does not say so.
    return op is torch.ops.aten.native_batch_norm.default or (may_alias and is_composite(op))


def is_composite(op: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(COMPOSITE)
    return has_kernel or COMPOSITE in op.py_kernels


def make_recipe(op: Any, args: Any, kwargs: Any, table: Table, known_result: Any = None) -> Recipe:
    """Call this in inference mode, where composite ops are not broken up before the table is consulted.

    `known_result` is the fake result if the caller has it. That saves running an op that stays whole.
    """
    recorder = _Recorder(table, symbols_of([args, list(kwargs.values())]))
    args, kwargs = map_aggregate((args, kwargs), recorder.add_input)
    if known_result is not None and op not in table and not op.is_view and not is_always_expanded(op):
        result = recorder.record(op, args, kwargs, map_aggregate(known_result, _own))
    else:
        editable = tuple(list(arg) if isinstance(arg, list) else arg for arg in args)  # FX's lists are immutable
        result = recorder.__torch_dispatch__(op, (), editable, dict(kwargs))
    refs = map_aggregate(result, recorder.ref)
    results = refs if isinstance(refs, list | tuple) else [refs]
    if not all(ref is None or isinstance(ref, Ref) for ref in results):
        raise Unsupported(f"{op} gives something other than a tensor or a flat list of them")
    bases = {ref: recorder.base(ref).number for ref in results if isinstance(ref, Ref)}
    bases = {ref: base for ref, base in bases.items() if base < recorder.input_count}
    given = tensors_in([args, list(kwargs.values())])
    for ref, base in bases.items():
        # A view of a parameter requires a gradient even under no_grad, and matmul chooses its method by that.
        if (index := ref.number - recorder.input_count) >= 0 and given[base].requires_grad and op is not _DETACH:
            step = recorder.steps[index]
            if step.value.dtype == given[base].dtype:
                recorder.steps[index] = step._replace(value=twin(step.value).requires_grad_())
    return Recipe(recorder.steps, refs, bases)


def _own(item: Any) -> Any:
    return twin(item) if isinstance(item, torch.Tensor) else item


class _Recorder(TorchDispatchMode):
    def __init__(self, table: Table, symbols: frozenset[Any]) -> None:
        super().__init__()
        self._table, self._symbols = table, symbols
        self.steps: list[Step] = []
        self.input_count = 0
        self._refs: dict[int, tuple[Ref, torch.Tensor]] = {}  # by id; holding the tensor keeps its id unique
        self._bases: dict[Ref, Ref] = {}  # for each view, the value that owns its memory

    def add_input(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            item = twin(item)  # the caller may pass one fake tensor for two different arguments
            self._refs[id(item)] = Ref(self.input_count), item
            self.input_count += 1
        return item

    def ref(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if id(item) not in self._refs:
            raise Unsupported("a decomposition reads a tensor that is not among its arguments")
        return self._refs[id(item)][0]

    def base(self, ref: Ref) -> Ref:
        return self._bases.get(ref, ref)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return args[0].fake_device
        if is_always_expanded(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            result = twin(op(*args))
            self._add(Step(args[0], (), {}, result))
            return result
        if op in self._table:
            with self:
                result = self._table[op](*args, **kwargs)
            if result is not NotImplemented:
                return result if is_composite(op) else self._as_declared(op, args, result)
        if torch.Tag.data_dependent_output in op.tags:
            raise Unsupported(f"{op} reads data")
        return self.record(op, args, kwargs, op(*args, **kwargs))

    def record(self, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
        parts = result if isinstance(result, list | tuple) else [result]
        tensors = [part for part in parts if isinstance(part, torch.Tensor)]
        if op._schema.returns and not any("Tensor" in str(item.type) for item in op._schema.returns):
            return result  # it only asks about a shape
        if not all(part is None or isinstance(part, torch.Tensor) for part in parts):
            raise Unsupported(f"{op} gives something other than a tensor or a flat list of them")
        if symbols_of(result) - self._symbols:
            raise Unsupported(f"the shape of {op} depends on data")
        if any(x.layout != torch.strided or x.is_conj() or x.is_neg() or id(x) in self._refs for x in tensors):
            raise Unsupported(f"{op} does not give a plain new tensor")
        whole = self._add(Step(op, map_aggregate(args, self.ref), map_aggregate(kwargs, self.ref), result))
        for index, part in enumerate(parts if parts is result else ()):
            if isinstance(part, torch.Tensor):
                self._add(Step(operator.getitem, (whole, index), {}, part))
        return self._as_declared(op, args, result) if op.is_view else result

    def _add(self, step: Step) -> Ref:
        ref = Ref(self.input_count + len(self.steps))
        self.steps.append(step)
        if isinstance(step.value, torch.Tensor):
            self._refs[id(step.value)] = ref, step.value
        return ref

    def _as_declared(self, op: Any, args: Any, result: Any) -> Any:
        """Whether a result shares memory follows from the op's schema, and not from the way it was decomposed."""

        def declare(item: Any) -> Any:
            if not isinstance(item, torch.Tensor):
                return item
            if op.is_view:
                if (base := self.base(self.ref(args[0]))) != self.ref(item):
                    self._bases[self.ref(item)] = base
                return item
            if self.base(self.ref(item)).number >= first_new:
                return item
            return self.__torch_dispatch__(torch.ops.aten.clone.default, (), (item,))

        given = [self.ref(item).number for item in tensors_in(args) if id(item) in self._refs]
        first_new = max([self.input_count - 1, *given]) + 1
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(declare, result))
        return declare(result)

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A decomposition may write to a tensor that it made itself, if nothing else shares that memory."""
        functional, target = out_of_place(op), args[0]
        ref = self.ref(target)
        if op is torch.ops.aten.detach_.default:
            return target
        if functional.is_view or ref.number < self.input_count or ref in self._bases or ref in self._bases.values():
            raise Unsupported(f"{op} writes to shared memory")
        result = self.__torch_dispatch__(functional, (), args, kwargs)
        if result.dtype != target.dtype:
            result = self.__torch_dispatch__(torch.ops.aten._to_copy.default, (), (result,), {"dtype": target.dtype})
        # The copy stands for the target from now on, and so it has the target's strides.
        self._add(Step(torch.ops.aten.clone.default, (self.ref(result),), {}, target))
        return target
