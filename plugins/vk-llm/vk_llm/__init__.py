"""Generate text with Hugging Face language models: `export.compile_decoder`, `decoder.Decoder`, and two commands."""

from collections.abc import Iterator
from typing import Any

from vkcore import hookimpl

VKCORE_API = 1

# The hooks import the kernel when called: `vkcore --help` imports this package, and must not wait for NumPy.


@hookimpl
def vk_op_impl() -> Iterator[Any]:
    from vk_llm.kernel import IMPL

    yield IMPL


@hookimpl
def vk_resize_fn() -> Iterator[Any]:
    from vk_llm.kernel import RESIZE

    yield RESIZE
