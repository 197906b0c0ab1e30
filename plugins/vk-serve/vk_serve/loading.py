"""Loads a model, in the server's process or in a replica's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vk_llm import LLM

from vk_serve.backend import Backend
from vk_serve.service import Service


@dataclass(frozen=True)
class Settings:
    model: str
    name: str  # in the API
    parallel: int
    max_queue: int
    chat_template: str | None
    options: Mapping[str, Any]  # those of `LLM`


@contextmanager
def loaded(settings: Settings, device: str | None) -> Iterator[Backend]:
    with LLM(settings.model, device=device, parallel=settings.parallel, **settings.options) as llm:
        if settings.chat_template is not None:
            llm.codec.chat_template = settings.chat_template
        yield Service(llm, settings.name, settings.max_queue)
