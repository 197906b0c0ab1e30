"""Switches off work that PyTorch and Python do while tracing, and whose results compiling never uses."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

_LARGE_GRAPH = 200  # nodes


@contextmanager
def without_overheads() -> Iterator[None]:
    """Tracing makes millions of long-lived objects to collect, and a stack trace for each node that nothing reads."""
    config: Any = getattr(torch.fx, "config", None)
    with ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        if hasattr(config, "do_not_emit_stack_traces"):  # older versions of torch have no such setting
            stack.callback(setattr, config, "do_not_emit_stack_traces", config.do_not_emit_stack_traces)
            config.do_not_emit_stack_traces = True
        yield


@contextmanager
def deferred_source() -> Iterator[None]:
    """Export turns its graph into Python source after each pass. Here that waits until the module is called."""
    recompile, thread = torch.fx.GraphModule.recompile, threading.get_ident()

    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        recompile(module)
        return module.forward(*args, **kwargs)

    def defer(module: Any) -> Any:
        is_plain = type(module.graph._codegen) is torch.fx.graph.CodeGen
        if threading.get_ident() != thread or not is_plain or len(module.graph.nodes) < _LARGE_GRAPH:
            return recompile(module)
        type(module).forward = forward  # each GraphModule has a class of its own
        return None

    with mock.patch.object(torch.fx.GraphModule, "recompile", defer):
        yield
