"""Generate text with Hugging Face language models: `export.compile_decoder`, `decoder.Decoder`, and commands."""

from collections.abc import Iterator
from typing import Any

from vkcore import hookimpl

VKCORE_API = 1

# `vkcore --help` imports this package and must not wait for NumPy, so the hooks import the kernel when they run.


@hookimpl
def vk_op_impl() -> Iterator[Any]:
    from vk_llm.kernel import IMPL, SCHEMA

    yield from (SCHEMA, IMPL)


@hookimpl
def vk_resize_fn() -> Iterator[Any]:
    from vk_llm.kernel import RESIZE

    yield RESIZE
