"""Loads a model, in the server's process or in a replica's."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from vk_llm import LLM, entries
from vk_llm.file_source import FileSource
from vk_llm.recipe import recipe_of

from vk_serve.backend import Backend
from vk_serve.embeddings import EmbeddingService
from vk_serve.service import Service
from vkcore import VkcoreError

_MODULES = "modules.json"  # sentence-transformers saves this with a model
_FOR_WRITING = ("calibrate", "lora", "cache_tokens")


@dataclass(frozen=True)
class Settings:
    model: str
    name: str  # in the API
    parallel: int
    max_queue: int
    chat_template: str | None
    truncate: bool
    options: Mapping[str, Any]  # those of `LLM`


def loaded(settings: Settings, device: str | None) -> AbstractContextManager[Backend]:
    return (_embedding if _embeds(settings) else _writing)(settings, device)


def _embeds(settings: Settings) -> bool:
    """The hub is asked only about a model that is new here. Another program may have fetched just some of its files."""
    options = {name: value for name, value in settings.options.items() if name != "cache_tokens"}
    recipe = recipe_of(settings.model, **options)
    if isinstance(recipe.source, FileSource):
        return False
    folder = recipe.source.on_disk()
    if not (folder and ((folder / _MODULES).is_file() or entries.home_of(recipe).exists())):
        folder = recipe.source.fetch_description(recipe.trust_remote_code)
    return (folder / _MODULES).is_file()


@contextmanager
def _writing(settings: Settings, device: str | None) -> Iterator[Backend]:
    if settings.truncate:
        raise VkcoreError(f"--truncate is for embedding models, and {settings.model} has no {_MODULES}. Leave it out.")
    with LLM(settings.model, device=device, parallel=settings.parallel, **settings.options) as llm:
        if settings.chat_template is not None:
            llm.codec.chat_template = settings.chat_template
        yield Service(llm, settings.name, settings.max_queue)


@contextmanager
def _embedding(settings: Settings, device: str | None) -> Iterator[Backend]:
    if importlib.util.find_spec("vk_embed") is None:
        raise VkcoreError(f"{settings.model} is an embedding model. Install vk-embed to serve it.")
    from vk_embed import Embedder

    options = dict(settings.options)
    unused = {name: options.pop(name) for name in _FOR_WRITING} | {"chat_template": settings.chat_template}
    if flags := [f"--{name.replace('_', '-')}" for name, value in unused.items() if value]:
        raise VkcoreError(f"{settings.model} is an embedding model, which takes no {flags[0]}. Leave it out.")
    with Embedder(settings.model, device=device, parallel=settings.parallel, **options) as embedder:
        yield EmbeddingService(embedder, settings.name, settings.parallel + settings.max_queue, settings.truncate)
