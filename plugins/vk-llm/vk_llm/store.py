"""Gets a model from the cache, compiles it first if it is not there, and loads it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from vk_llm import console, entries
from vk_llm.engine.engine import Engine
from vk_llm.engine.loading import load_engine
from vk_llm.entries import Entry
from vk_llm.file_source import FileSource
from vk_llm.recipe import Recipe
from vk_llm.seq2seq.layout import Description
from vk_llm.seq2seq.runner import load_seq2seq
from vkcore import VkcoreError

_Loaded = TypeVar("_Loaded")


def find_or_build(recipe: Recipe, device: int | str | None = None) -> Entry:
    """A model is compiled only if its weights can fit `device`."""
    location = recipe.source.on_disk()
    return (location and entries.find(recipe, entries.key_of(recipe, location))) or _build(recipe, device)


def load(recipe: Recipe, entry: Entry, device: int | str | None, cache_tokens: int | None = None) -> Engine:
    return load_with(lambda whole: _load(whole, recipe.parallel, cache_tokens, device), recipe, entry, device)


def load_with(loader: Callable[[Entry], _Loaded], recipe: Recipe, entry: Entry, device: int | str | None) -> _Loaded:
    """If the program does not load because its file is damaged, it is compiled again."""
    if entry.cpu_ops:
        console.note(f"These ops run in PyTorch, on the CPU, which is slow: {', '.join(entry.cpu_ops)}.")
    if own_ops := [op for op in entry.cpu_ops if op.startswith("vk_")]:
        importlib.import_module("vk_llm.torch_op")
        if not all(op.startswith("vk_llm.") for op in own_ops):
            importlib.import_module("vk_llm.stand_ins").installed()  # Importing a plugin's stand-ins defines their ops.
    try:
        return loader(entry)
    except VkcoreError:
        if entry.is_whole():
            raise
    console.note("The compiled model in the cache is damaged.")
    return loader(_build(recipe, device))


def _load(entry: Entry, parallel: int, cache_tokens: int | None, device: int | str | None) -> Engine:
    if (description := Description.read(entry.metadata)) and (ignored := ", ".join(description.ignored)):
        console.note(f"These settings of the model's generation config are not applied: {ignored}.")
    with console.progress("Loading") as advance:
        if description:
            return load_seq2seq(entry.path, entry.metadata, entry.context, device, advance)
        engine = load_engine(entry.path, entry.metadata, entry.context, parallel, cache_tokens, device, advance)
    if (slots := engine.runner.slots) < parallel and engine.runner.layout.page_size:
        console.note(f"The device has room for the state of only {slots} sequences at a time.")
    elif slots < parallel:
        console.note("This model's code does not allow batches, so it writes one reply at a time.")
    return engine


def _build(recipe: Recipe, device: int | str | None) -> Entry:
    source, home = recipe.source, entries.home_of(recipe)
    if recipe.lora:
        with _needing_torch():
            from vk_llm.lora import check_adapter
        check_adapter(recipe.lora)
    location = source.fetch() if isinstance(source, FileSource) else source.fetch_description(recipe.trust_remote_code)
    try:
        # The lock comes before torch is imported, so that a process that only waits for another stays small.
        with entries.locked(home):
            entry = entries.find(recipe, entries.key_of(recipe, location))
            if entry and entry.is_whole():
                return entry
            if entry:
                entry.path.with_suffix(".entry").unlink()
            return _compile(recipe, location, device)
    except OSError as error:
        raise VkcoreError(
            f"Cannot write to the cache in {home}: {error.strerror}. Set VKCORE_CACHE to another folder."
        ) from error


def _compile(recipe: Recipe, location: Path, device: int | str | None) -> Entry:
    with _needing_torch():
        from vk_llm import building, fitting
    # The key is taken before the files are read. If one changes meanwhile, the next run compiles again.
    if isinstance(recipe.source, FileSource):
        key = entries.key_of(recipe, location)
        stored = recipe.source.read(location)
        fitting.check_fit(stored.config, recipe, device, stored.is_quantized, stored.precision)
        return entries.write(recipe, key, building.build_stored(stored, recipe))
    if recipe.builder:
        with _needing_torch():
            builder = importlib.import_module(recipe.builder)
        config = builder.read_config(location, recipe)
    else:
        builder, config = building, building.read_config(location, recipe)
    building.check_context(config, recipe.context)
    fitting.check_fit(config, recipe, device, building.checkpoint_reader(location, recipe) is not None, "fp32")
    recipe.source.fetch_weights(location)
    key = entries.key_of(recipe, location)
    return entries.write(recipe, key, builder.build(location, config, recipe))


@contextmanager
def _needing_torch() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:
        raise VkcoreError(f"Compiling needs torch and Transformers: {error}. Install them.") from error
