"""Gets a model from the cache, compiles it first if it is not there, and loads it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import vkcore
from vk_llm import console, entries
from vk_llm.abilities import CONTEXT_SIZE
from vk_llm.decoder import Decoder
from vk_llm.entries import Entry
from vk_llm.file_source import FileSource
from vk_llm.kernel import SAMPLE
from vk_llm.recipe import Recipe
from vkcore import VkcoreError


def find_or_build(recipe: Recipe, device: int | str | None = None) -> Entry:
    """A model is compiled only if its weights can fit `device`."""
    location = recipe.source.on_disk()
    return (location and entries.find(recipe, entries.key_of(recipe, location))) or _build(recipe, device)


def load(recipe: Recipe, entry: Entry, device: int | str | None, prompt_length: int | None = None) -> Decoder:
    """A decoder that is prepared for prompts of any length, or of `prompt_length` alone.

    If the program does not load because its file is damaged, it is compiled again.
    """
    if entry.cpu_ops:
        console.note(f"These ops run in PyTorch, on the CPU, which is slow: {', '.join(entry.cpu_ops)}.")
    if SAMPLE in entry.cpu_ops:
        importlib.import_module("vk_llm.torch_op")
    if any(op.startswith("vk_") and op != SAMPLE for op in entry.cpu_ops):
        importlib.import_module("vk_llm.stand_ins").installed()  # Importing a plugin's stand-ins defines their ops.
    try:
        return _load(entry, device, prompt_length)
    except VkcoreError:
        if entry.is_whole():
            raise
    console.note("The compiled model in the cache is damaged.")
    return _load(_build(recipe, device), device, prompt_length)


def _load(entry: Entry, device: int | str | None, prompt_length: int | None) -> Decoder:
    sizes = {CONTEXT_SIZE: entry.context} if len(entries.contexts_of(entry.path)) > 1 else {}
    with console.progress("Loading") as advance:
        model = vkcore.load(entry.path, device, progress=advance, sizes=sizes)
    try:
        decoder = Decoder(model, context=entry.context, prepare=False)
        with console.progress("Preparing shaders") as advance:
            decoder.prepare(prompt_length, advance)
    except BaseException:
        model.close()
        raise
    return decoder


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
    config = building.read_config(location, recipe)
    building.check_context(config, recipe.context)
    fitting.check_fit(config, recipe, device, building.checkpoint_reader(location, recipe) is not None, "fp32")
    recipe.source.fetch_weights(location)
    key = entries.key_of(recipe, location)
    return entries.write(recipe, key, building.build(location, config, recipe))


@contextmanager
def _needing_torch() -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError) as error:
        raise VkcoreError(f"Compiling needs torch and Transformers: {error}. Install them.") from error
