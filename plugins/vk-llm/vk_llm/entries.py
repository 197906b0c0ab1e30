"""The files of the cache of compiled models.

Each model has one folder for each way to quantize or adapt it. An entry in that folder is a program and a description,
both named KEY_PRECISION-LOW-HIGH. The key covers the model's files and the code that compiled them, and the program
serves contexts from LOW to HIGH. If its sliding windows are in rings, and so hold one sequence, `_one` follows
PRECISION. The description is written last and holds the checksums of both, so a partial entry
is never used.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import importlib_metadata
import xxhash

from vk_llm import checkpoints, console, formats
from vk_llm.abilities import Abilities
from vk_llm.engine.layout import Layout
from vk_llm.recipe import Recipe
from vk_llm.source import fingerprint
from vk_llm.text import Codec
from vkcore.plugin import cache_folder

if TYPE_CHECKING:
    from vkcore import Program

LABEL = "model.json"  # tells `vkcore cache` which model a folder holds
_DIGEST_BYTES = 16
_FOR_ONE = "_one"


@dataclass
class Built:
    """A model that has just been compiled, with what it gets when the user asks for no context or precision."""

    program: Program
    codec: Codec
    default_context: int
    default_precision: str


@dataclass
class Entry:
    path: Path  # of the program
    context: int  # the one that the recipe asked for, or else the model's default
    checksum: str  # of the program
    cpu_ops: list[str]
    codec: Codec
    metadata: dict[str, str]  # of the program

    def is_whole(self) -> bool:
        return self.path.is_file() and _file_digest(self.path) == self.checksum


def root() -> Path:
    return cache_folder("llm")


def home_of(recipe: Recipe) -> Path:
    """The folder for a recipe's entries. It is the same for every context and precision."""
    identity = (recipe.source, recipe.quantize, recipe.trust_remote_code, os.environ.get("VKCORE_DISABLE", ""))
    extras: tuple[Any, ...] = (recipe.calibrate, str(recipe.lora)) if recipe.calibrate or recipe.lora else ()
    extras += (recipe.builder,) if recipe.builder else ()
    name = Path(recipe.source.name).name[:48].replace(":", "-")  # Windows allows no colon
    return root() / f"{name}-{recipe.quantize}-{_digest(identity + extras)}"


def key_of(recipe: Recipe, location: Path) -> str:
    """The key for the model in this folder or file."""
    adapter = recipe.lora and fingerprint(recipe.lora, with_code=False)
    builder = list(map(_file_digest, _sources(recipe.builder.partition(".")[0]))) if recipe.builder else []
    return _digest((recipe.source.fingerprint(location, recipe.trust_remote_code), adapter, _compilers(), *builder))


def contexts_of(path: Path) -> range:
    """The contexts that an entry serves, read from the name of one of its files."""
    bounds = re.fullmatch(r"\w+-(\d+)-(\d+)", path.stem)
    return range(int(bounds[1]), int(bounds[2]) + 1) if bounds else range(0)


def precision_of(path: Path) -> str:
    """Read from the name of one of an entry's files. It is empty for the entries of older versions."""
    return path.stem.partition("-")[0].partition("_")[2].removesuffix(_FOR_ONE)


def find(recipe: Recipe, key: str) -> Entry | None:
    """Of two entries that serve, one with rings is chosen, or else that for shorter contexts, which may be faster."""
    paths = [
        path for path in home_of(recipe).glob(f"{key}_*.entry") if recipe.parallel == 1 or _FOR_ONE not in path.name
    ]
    for path in sorted(paths, key=lambda path: (_FOR_ONE not in path.name, contexts_of(path).stop)):
        if (entry := _read(path, recipe)) and entry.context in contexts_of(path):
            return entry
    return None


def write(recipe: Recipe, key: str, built: Built) -> Entry:
    """Also deletes the entries with other keys, which are out of date. The caller must hold the folder's lock."""
    program, codec, default_context = built.program, built.codec, built.default_context
    precision = recipe.precision or built.default_precision
    home, abilities = home_of(recipe), Abilities.read(program.metadata)
    assert abilities
    has_rings = recipe.parallel == 1 and not Layout.read(program.metadata).page_size and abilities.overwritten
    path = (
        home / f"{key}_{precision}{_FOR_ONE if has_rings else ''}-{abilities.min_context}-{abilities.max_context}.vkp"
    )
    for old in home.iterdir():
        is_kept = old.name.startswith(key) and old.stem != path.stem
        if old.suffix == ".partial" or (old.suffix in (".vkp", ".entry") and not is_kept):
            old.unlink()
    label = {"model": recipe.source.name, "quantize": recipe.quantize, "calibrate": recipe.calibrate}
    (home / LABEL).write_text(json.dumps(label | {"lora": recipe.lora and str(recipe.lora)}))
    program.save(path)
    context, metadata = recipe.context or default_context, dict(program.metadata)
    entry = Entry(path, context, _file_digest(path), sorted(program.report.cpu_ops), codec, metadata)
    fields = {"default_context": default_context, "checksum": entry.checksum, "cpu_ops": entry.cpu_ops}
    fields |= {"default_precision": built.default_precision, "metadata": metadata}
    content = json.dumps(fields | {"codec": asdict(codec)}).encode()
    path.with_suffix(".entry").write_bytes(xxhash.xxh3_128_digest(content) + content)
    return entry


def _read(description: Path, recipe: Recipe) -> Entry | None:
    try:
        stored = description.read_bytes()
    except OSError:
        return None
    if xxhash.xxh3_128_digest(stored[_DIGEST_BYTES:]) != stored[:_DIGEST_BYTES]:
        return None
    fields = json.loads(stored[_DIGEST_BYTES:])
    if precision_of(description) != (recipe.precision or fields["default_precision"]):
        return None
    context, codec = recipe.context or fields["default_context"], Codec(**fields["codec"])
    path = description.with_suffix(".vkp")
    return Entry(path, context, fields["checksum"], fields["cpu_ops"], codec, fields["metadata"])


@contextlib.contextmanager
def locked(home: Path) -> Iterator[None]:
    """Keeps other processes from changing the folder."""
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


def _compilers() -> list[tuple[str, str, list[str]]]:
    """The version and source of the core and of each plugin. An editable install changes without a new version."""
    installed = importlib_metadata.entry_points()
    entries = [
        entry for group in ("vkcore", checkpoints.GROUP, formats.GROUP) for entry in installed.select(group=group)
    ]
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
