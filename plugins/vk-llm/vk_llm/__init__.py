"""Generate text with Hugging Face language models: `LLM`, `export.compile_decoder`, `decoder.Decoder`, commands."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vkcore import hookimpl

if TYPE_CHECKING:
    from vk_llm.llm import LLM

__all__ = ["LLM"]
VKCORE_API = 1

# `vkcore --help` imports this package and must not wait for NumPy, so the hooks import the kernel when they run.


@hookimpl
def vk_op_impl() -> Iterator[Any]:
    from vk_llm.kernel import IMPLS, SCHEMAS

    yield from (*SCHEMAS, *IMPLS)


@hookimpl
def vk_resize_fn() -> Iterator[Any]:
    from vk_llm.kernel import RESIZES

    yield from RESIZES


def __getattr__(name: str) -> Any:
    if name != "LLM":
        raise AttributeError(f"module 'vk_llm' has no attribute {name!r}")
    from vk_llm.llm import LLM

    return LLM
