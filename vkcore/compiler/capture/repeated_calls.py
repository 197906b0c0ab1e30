"""Speeds up `torch.export` by working out the result of each distinct ATen call only once.

Export spends most of its time on the shapes and strides of fake results, which repeat from layer to layer. The model's
Python still runs in full and every call still gets its node, so nothing is assumed about which layers are alike.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._subclasses import FakeTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.node import map_aggregate

from vkcore.compiler.capture.exported import SYMBOLIC
from vkcore.compiler.capture.symbolic import key_of, symbols_of, tensors_in, twin

# A reused result has the right type and layout, but shares the storage of the first one. These would notice.
_STORAGE_QUERIES = frozenset(
    {"_base", "_is_view", "_version", "is_set_to", "data_ptr", "__deepcopy__"}
    | {"storage", "untyped_storage", "_typed_storage"}
)


class _Result(NamedTuple):
    template: Any  # a copy of the fake result
    meta: dict[str, Any]  # what export noted about it
    same_as: int | None  # the number of the tensor argument that the op returned itself, if it did


class RepeatedCalls:
    def __init__(self) -> None:
        self._results: dict[Hashable, _Result] = {}
        self._trace_call = proxy_tensor.proxy_call
        self._thread = threading.get_ident()
        self._near_constants: dict[int, Any] = {}  # by id, the views of tensors whose value export keeps track of
        self._writes = 0
        self._reads: dict[int, tuple[int, Any]] = {}  # by id, each tensor whose data gave a symbol, and `_writes` then
        self._rereads = False
        self.reused = 0
        self._has_failed = False

    @property
    def was_involved(self) -> bool:
        """Whether a failed export may have failed because of this class."""
        return bool(self.reused) or self._has_failed

    @contextmanager
    def installed(self) -> Iterator[None]:
        with mock.patch.object(proxy_tensor, "proxy_call", self._call):
            yield

    def may_have_misled(self, names: Collection[str]) -> bool:
        """Whether the trace could differ from a plain one, given the names of the methods that the model called.

        Export knows that `x.item()` has changed by the count of writes to x's storage, which a reused result lacks.
        """
        return bool(self.reused) and (self._rereads or not _STORAGE_QUERIES.isdisjoint(names))

    def _call(self, mode: Any, op: Any, pre_dispatch: bool, args: Any, kwargs: Any) -> Any:
        if not pre_dispatch or threading.get_ident() != self._thread:
            return self._trace_call(mode, op, pre_dispatch, args, kwargs)
        tracer, tensors = mode.tracer, tensors_in([args, list(kwargs.values())])
        self._writes += op._schema.is_mutable
        with self._own_work():
            has_constant = any(self._is_near_constant(tensor, tracer) for tensor in tensors)
            key = None if has_constant else _key(tracer, op, args, kwargs, tensors)
            if key in self._results:
                return self._reuse(self._results[key], tracer, op, (args, kwargs), tensors)
        result = self._trace_call(mode, op, pre_dispatch, args, kwargs)
        with self._own_work():
            if has_constant and op.is_view:
                self._near_constants |= {id(view): view for view in tensors_in(result)}
            if symbols_of(result) - symbols_of([args, list(kwargs.values())]):
                for tensor in tensors:
                    self._rereads |= self._reads.setdefault(id(tensor), (self._writes, tensor))[0] != self._writes
            elif key is not None and type(result) is FakeTensor:
                self._remember(key, result, tracer, op, tensors)
        return result

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception:
            self._has_failed = True
            raise

    def _is_near_constant(self, tensor: Any, tracer: Any) -> bool:
        slot = proxy_tensor.get_proxy_slot(tensor, tracer, None) if type(tensor) is FakeTensor else None
        return (
            slot is None
            or slot.constant is not None
            or tensor.constant is not None
            or id(tensor) in self._near_constants
        )

    def _remember(self, key: Hashable, result: Any, tracer: Any, op: Any, tensors: list[Any]) -> None:
        if self._is_near_constant(result, tracer) or result.layout != torch.strided:
            return
        node = proxy_tensor.get_proxy_slot(result, tracer).proxy.node
        if node.target is op:
            same_as = next((number for number, tensor in enumerate(tensors) if tensor is result), None)
            meta = {name: node.meta[name] for name in ("val", "tensor_meta") if name in node.meta}
            with proxy_tensor.disable_proxy_modes_tracing():
                self._results[key] = _Result(twin(result), meta, same_as)

    def _reuse(self, known: _Result, tracer: Any, op: Any, arguments: Any, tensors: list[Any]) -> Any:
        def proxy_of(item: Any) -> Any:
            if isinstance(item, SYMBOLIC):
                return proxy_tensor.fetch_sym_proxy(tracer)(item)
            return proxy_tensor.get_proxy_slot(item, tracer).proxy if isinstance(item, torch.Tensor) else item

        self.reused += 1
        args, kwargs = map_aggregate(arguments, proxy_of)
        name = tracer.graph._target_to_str(op.overloadpacket.__name__)
        proxy = tracer.create_proxy("call_function", op, args, dict(kwargs), name=name)
        proxy.node.meta.update(known.meta)
        result = twin(known.template) if known.same_as is None else tensors[known.same_as]
        proxy_tensor.set_proxy_slot(result, tracer, proxy_tensor._ProxyTensor(proxy, None))
        return result


def _key(tracer: Any, op: Any, args: Any, kwargs: Any, tensors: list[Any]) -> Hashable:
    """None for a call whose result may depend on more than the kinds of its arguments."""
    depends_on_more = torch.is_grad_enabled() or torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu")
    if depends_on_more or op.namespace != "aten" or torch.Tag.inplace_view in op.tags or "strided" in op.name():
        return None
    if torch._C._functorch.peek_interpreter_stack() is not None or (op._schema.is_mutable and "out" in kwargs):
        return None
    ids = list(map(id, tensors))
    try:
        return tracer, op, key_of((args, tuple(kwargs.items()), torch.get_default_dtype())), tuple(map(ids.index, ids))
    except (TypeError, RuntimeError):  # an argument is no plain value, or a tensor has no strides
        return None
