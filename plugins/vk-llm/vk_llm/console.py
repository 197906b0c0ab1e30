"""What the commands read and show. Only the model's text goes to stdout."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from vkcore import VkcoreError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_Piece = TypeVar("_Piece")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Prints a model's text. A terminal gets no control codes, and characters that it lacks are replaced."""
    text = _CONTROLS.sub("", text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows a bar, and yields a function that takes (done, total). Without a terminal it prints only the label."""
    if not sys.stderr.isatty():
        note(f"{label}...")
        yield lambda done, total: None
        return
    with _bar(label) as update:
        yield lambda done, total: update(completed=done, total=total)


@contextmanager
def stages(label: str) -> Iterator[Callable[[str], None]]:
    """Shows a long task, and yields a function to call with the name of each stage as it begins."""
    if not sys.stderr.isatty():
        note(f"{label}...")
        yield lambda stage: note(f"  {stage}")
        return
    with _bar(label) as update:
        yield lambda stage: update(description=f"{label}: {stage}", refresh=True)


@contextmanager
def _bar(label: str) -> Iterator[Callable[..., None]]:
    """The bar pulses until it is given a total."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # Rich shows what is printed meanwhile above the bar. It would do so with text that is meant for a pipe or a file.
    options: dict[str, Any] = {"transient": True, "refresh_per_second": 4, "redirect_stdout": sys.stdout.isatty()}
    with Progress(*columns, console=Console(stderr=True), **options) as bars:
        yield partial(bars.update, bars.add_task(label, total=None))


def with_wait_shown(pieces: Iterator[_Piece]) -> Iterator[_Piece]:
    """On a terminal, shows a bar until the first piece comes, since a long prompt can take a while."""
    if sys.stderr.isatty():
        with progress("Reading the prompt"):
            first = next(pieces)
        yield first
    yield from pieces


def stdin() -> Any:
    if sys.stdin is None:
        raise VkcoreError("Standard input is closed, so there is no prompt to read. Pipe one in.")
    return sys.stdin


def read_prompt(path: Path | None) -> str:
    """Reads a file, or stdin if `path` is None. The BOM and final line ends are dropped, and CRLF becomes LF."""
    data = path.read_bytes() if path else stdin().buffer.read()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read().rstrip("\n")
    except UnicodeError as error:
        raise VkcoreError(f"{path or 'Standard input'} is not UTF-8 text. Save it as UTF-8.") from error


def read_turns() -> Iterator[str]:
    """The lines of stdin that are not blank, each as soon as it is typed."""
    if not stdin().isatty():
        stream = stdin().buffer
        encoding = json.detect_encoding(stream.peek(4)) if hasattr(stream, "peek") else "utf-8-sig"
        try:
            # Bytes that are not UTF-8 are refused later, by the codec, so that the turns before them get answers.
            yield from filter(None, map(str.strip, io.TextIOWrapper(stream, encoding, "surrogateescape")))
        except UnicodeError as error:
            raise VkcoreError("Standard input is not UTF-8 text. Save it as UTF-8.") from error
        return
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            note("")
            return
        if line.strip():
            yield line.strip()
