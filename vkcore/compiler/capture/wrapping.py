"""Puts code around a module's `forward` while it is traced."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def around_forward(model: torch.nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within the block, a call of `forward` is `wrapper(forward, *args, **kwargs)`, unless it is a recursive one."""
    forward, own = model.forward, vars(model).get("forward")
    is_running = False

    @functools.wraps(forward, updated=())  # a copied __signature__ would still list `self`
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        if is_running:
            return forward(*args, **kwargs)
        is_running = True
        try:
            return wrapper(forward, *args, **kwargs)
        finally:
            is_running = False

    vars(model)["forward"] = wrapped
    try:
        yield
    finally:
        del vars(model)["forward"]
        if own is not None:
            vars(model)["forward"] = own
