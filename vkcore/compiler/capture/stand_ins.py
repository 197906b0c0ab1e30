"""Runs plugins' early decompositions in place of the ops that the model calls, before export sees those."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vkcore.program import aten
from vkcore.registry.registry import Registry


class StandIns(TorchFunctionMode):
    def __init__(self, registry: Registry) -> None:
        super().__init__()
        self._by_caller: dict[Any, dict[Any, Callable[..., Any]]] = {}
        for _, record in registry.decompositions.values():
            if record.early and record.function and record.op not in registry.impls and (op := aten.lookup(record.op)):
                packet = op.overloadpacket
                for caller in (packet, op, *(getattr(home, packet.__name__, op) for home in (torch, torch.Tensor))):
                    self._by_caller.setdefault(caller, {})[op] = record.function

    def around(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._by_caller:
            return forward(*args, **kwargs)
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.cond has Dynamo trace its branches, and this method with them.
        if not torch.compiler.is_dynamo_compiling():
            for op, stand_in in self._by_caller.get(function, {}).items():
                if _fits(op, args, kwargs) and (result := stand_in(*args, **kwargs)) is not NotImplemented:
                    return result
        return function(*args, **kwargs)


def _fits(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the arguments are those of this overload."""
    if op.overloadpacket.overloads() == [op._overloadname]:
        return True
    try:
        return torch._C._jit_resolve_packet(op._schema.name, *args, **kwargs) == op._overloadname
    except RuntimeError:
        return False
