"""Turns a PyTorch model into a Program: export, patterns, passes, partitioning."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    *,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    dynamic_buffers: Mapping[str, Mapping[int, Any]] | None = None,
    metadata: Mapping[str, str] | None = None,
    progress: Callable[[str], object] | None = None,
    **options: Any,
) -> Program:
    """Compile an `nn.Module` with example inputs, or an `ExportedProgram`. Needs no Vulkan driver.

    `args`, `kwargs` and `dynamic_shapes` are as for `torch.export.export`. `precision="fp16"` stores weights and
    matrix operands as halves. `plugins` names the only plugins to use, and `disable` those to leave out, or single
    features as "plugin:name". With `fallback=False`, an op that no plugin takes is an error. Plugins declare `options`.

    `methods` compiles several methods over one copy of the weights and buffers: it maps each name to its `args`,
    `kwargs` and `dynamic_shapes`. `dynamic_buffers` maps a buffer's name to Dims for its axes, whose sizes `load` then
    takes. `metadata` is text that is kept with the program. `progress` is told the name of each stage as it begins.
    """
    from vkcore.program.contents import DEFAULT_METHOD
    from vkcore.registry import selection

    if precision not in ("fp32", "fp16"):
        raise VkcoreError(f"precision must be 'fp32' or 'fp16', not {precision!r}.")
    if methods is not None and not (args is None and kwargs is None and dynamic_shapes is None):
        raise VkcoreError("With methods=, each method has its own args, kwargs and dynamic_shapes. Move them there.")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(
        isinstance(item, str) for pair in metadata.items() for item in pair
    ):
        raise VkcoreError("metadata= takes a dict whose keys and values are all text.")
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
        from vkcore.compiler.methods import Example, read_methods
        from vkcore.compiler.pipeline import Pipeline
        from vkcore.program.spill import spilling

        examples = {DEFAULT_METHOD: Example(args, kwargs, dynamic_shapes)} if methods is None else read_methods(methods)
        pipeline = Pipeline(registry, precision, registry.options | options, progress or (lambda stage: None))
        with spilling():
            program = pipeline.run(model, examples, dynamic_buffers or {})
        program.metadata = dict(metadata)
        return pipeline.finish(program, fallback)
