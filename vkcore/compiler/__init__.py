"""Turns a PyTorch model into a Program: export, patterns, passes, partitioning."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.program.program import Program

_importing = threading.Lock()  # PyTorch's circular imports fail when two threads start them


def compile(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    precision: str = "fp32",
    plugins: Iterable[str] | None = None,
    disable: Iterable[str] = (),
    fallback: bool = True,
    **options: Any,
) -> Program:
    """Compile an `nn.Module` with example inputs, or an `ExportedProgram`. Needs no Vulkan driver.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. `precision="fp16"` stores weights and
    matrix operands as halves. `plugins` names the only plugins to use, and `disable` those to leave out, or single
    features as "plugin:name". With `fallback=False`, an op that no plugin takes is an error. Plugins declare `options`.
    """
    from vkcore.registry import selection

    if precision not in ("fp32", "fp16"):
        raise VkcoreError(f"precision must be 'fp32' or 'fp16', not {precision!r}.")
    registry = selection.for_compile(plugins, disable)
    if unknown := sorted(options.keys() - registry.options.keys()):
        known = ", ".join(sorted(registry.options)) or "none"
        raise VkcoreError(
            f"Unknown option: {', '.join(unknown)}. Enable the plugin that declares it; these declare: {known}."
        )
    try:
        with _importing:
            from torch._dynamo.convert_frame import compile_lock
    except ImportError as error:
        raise VkcoreError("Compiling needs PyTorch. Install torch 2.11 or later.") from error
    # Tracing patches PyTorch's globals, so threads take turns. A lock of our own could deadlock with torch.compile's.
    with compile_lock:
        from vkcore.compiler.capture.tracing import trace
        from vkcore.compiler.pipeline import build_program

        traced = trace(model, args, kwargs, dynamic_shapes, registry)
        return build_program(traced, registry, precision, fallback, registry.options | options)
