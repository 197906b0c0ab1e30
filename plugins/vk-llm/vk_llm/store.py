"""The cache of compiled models.

A recipe has one folder. In it lie a program and its description, named by a key that covers the model's files and the
code that compiled them. The description is written last and holds the checksums of both, so no partial entry is used.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import importlib_metadata
import xxhash

import vkcore
from vk_llm import console
from vk_llm.decoder import Decoder
from vk_llm.kernel import SAMPLE
from vk_llm.recipe import Recipe
from vk_llm.source import fingerprint
from vk_llm.text import Codec
from vkcore.plugin import VkcoreError, cache_folder

_DIGEST_BYTES = 16


@dataclass
class Entry:
    path: Path  # of the program
    checksum: str  # of the program
    context: int
    cpu_ops: list[str]
    codec: Codec

    def is_whole(self) -> bool:
        return self.path.is_file() and _file_digest(self.path) == self.checksum


def find_or_build(recipe: Recipe) -> Entry:
    folder = recipe.source.folder_on_disk()
    return (folder and _read(_program_path(recipe, folder))) or _build(recipe)


def load(recipe: Recipe, entry: Entry, device: int | str | None) -> Decoder:
    """A program that does not load is built again if it is damaged; any other failure stands."""
    if entry.cpu_ops:
        console.note(f"These ops run in PyTorch, on the CPU, which is slow: {', '.join(entry.cpu_ops)}.")
    if SAMPLE in entry.cpu_ops:
        importlib.import_module("vk_llm.torch_op")
    try:
        return _load(entry, device)
    except VkcoreError:
        if entry.is_whole():
            raise
    console.note("The compiled model in the cache is damaged.")
    return _load(_build(recipe), device)


def _load(entry: Entry, device: int | str | None) -> Decoder:
    with console.progress("Loading") as advance:
        return Decoder(vkcore.load(entry.path, device, progress=advance), context=entry.context)


def _build(recipe: Recipe) -> Entry:
    folder = recipe.source.fetch_description(with_code=recipe.trust_remote_code)
    try:
        # Ahead of importing torch, so that a process that only waits stays small.
        with _locked(_home(recipe)):
            entry = _read(_program_path(recipe, folder))
            return entry if entry and entry.is_whole() else _compile(recipe, folder)
    except OSError as error:
        raise VkcoreError(
            f"Cannot write to the cache in {_home(recipe)}: {error.strerror}. Set VKCORE_CACHE to another folder."
        ) from error


@contextlib.contextmanager
def _locked(home: Path) -> Iterator[None]:
    import filelock

    home.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(home / "lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        console.note("Waiting for another process that is compiling this model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _compile(recipe: Recipe, folder: Path) -> Entry:
    try:
        from vk_llm import building
    except (ImportError, OSError) as error:
        raise VkcoreError(f"Compiling needs torch and Transformers: {error}. Install them.") from error
    config = building.read_config(folder, recipe)
    context = building.choose_context(config, recipe.context)
    recipe.source.fetch_weights(folder)
    path = _program_path(recipe, folder)
    program, codec = building.build(folder, config, context, recipe)
    for stale in path.parent.iterdir():
        if stale.suffix in (".vkp", ".entry", ".partial"):
            stale.unlink()
    program.save(path)
    return _write(Entry(path, _file_digest(path), context, sorted(program.report.cpu_ops), codec))


def _write(entry: Entry) -> Entry:
    content = json.dumps({name: item for name, item in asdict(entry).items() if name != "path"}).encode()
    entry.path.with_suffix(".entry").write_bytes(xxhash.xxh3_128_digest(content) + content)
    return entry


def _read(path: Path) -> Entry | None:
    try:
        stored = path.with_suffix(".entry").read_bytes()
    except OSError:
        return None
    if xxhash.xxh3_128_digest(stored[_DIGEST_BYTES:]) != stored[:_DIGEST_BYTES]:
        return None
    fields = json.loads(stored[_DIGEST_BYTES:])
    return Entry(path, **fields | {"codec": Codec(**fields["codec"])})


def _home(recipe: Recipe) -> Path:
    disabled = os.environ.get("VKCORE_DISABLE", "")
    return cache_folder("llm") / f"{Path(recipe.source.name).name[:48]}-{recipe.quantize}-{_digest((recipe, disabled))}"


def _program_path(recipe: Recipe, folder: Path) -> Path:
    return _home(recipe) / f"{_digest((fingerprint(folder, recipe.trust_remote_code), _compilers()))}.vkp"


def _compilers() -> list[tuple[str, str, list[str]]]:
    """The core and each plugin, with its Python source: that of an editable install changes while its version stays."""
    entries = importlib_metadata.entry_points(group="vkcore")
    versions = {entry.module.partition(".")[0]: entry.dist.version if entry.dist else "" for entry in entries}
    versions["vkcore"] = importlib_metadata.version("vkcore")
    return [(name, version, list(map(_file_digest, _sources(name)))) for name, version in sorted(versions.items())]


def _sources(module: str) -> list[Path]:
    spec = importlib.util.find_spec(module)
    if spec is None:
        return []
    files = [path for folder in spec.submodule_search_locations or () for path in Path(folder).rglob("*.py")]
    return [path for path in sorted(files) or [Path(spec.origin or "")] if path.is_file()]


def _digest(item: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(item).encode())


def _file_digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
