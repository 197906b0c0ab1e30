"""What the names of GGUF files say: which are parts of one model, and how each is quantized."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from vkcore import VkcoreError

MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(r"(?<![^-._/])((?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)\w*)(?![^-./])", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-._/])imatrix(_\w+)?\.gguf$", re.IGNORECASE)


def claims(path: Path) -> bool:
    """Some programs keep GGUF files under names of their own, so the content counts too."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def parts_of(path: Path) -> list[Path]:
    """All the files of the model that `path` is part of, in order. They need not exist."""
    return [path.with_name(name) for name in _parts(path.name)]


def choose(names: Sequence[str], tag: str, repository: str) -> list[str]:
    """The files of the model that a tag such as Q4_K_M stands for, or none if the repository has no GGUF model.

    The tag may be any part of a name between separators, or the whole name.
    """
    files = [name for name in names if name.lower().endswith(".gguf") and not _NOT_A_MODEL.search(name)]
    models = sorted({_parts(name)[0] for name in files})
    if not models:
        return []
    word = re.compile(rf"(?<![^-._/]){re.escape(tag)}(?![^-./])", re.IGNORECASE)
    found = [name for name in models if word.search(name)]
    # Q4_K_XL is a word of UD-Q4_K_XL too, and Q4_0 may name a folder of other types.
    found = [name for name in found if _tag_of(name).lower() == tag.lower()] or found
    if not found:
        tags = ", ".join(sorted(set(map(_tag_of, models))))
        raise VkcoreError(f"{repository} has no GGUF file for {tag}. Give one of {tags}.")
    if len(found) > 1:
        raise VkcoreError(
            f"{repository} has several GGUF files for {tag}: {', '.join(found)}. Put one's name after the colon."
        )
    return _parts(found[0])


def _parts(name: str) -> list[str]:
    if not (match := _PART.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]


def _tag_of(name: str) -> str:
    return [name, *_TAG.findall(name)][-1]
