"""What the commands read and show. Only the model's text goes to stdout."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vkcore import VkcoreError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show(text: str) -> None:
    """A model's text must not steer the terminal, nor fail on one that lacks a character."""
    text = _CONTROLS.sub("", text) if sys.stdout.isatty() else text
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar, which pulses until it is told (done, total). Away from a terminal, one line."""
    if not sys.stderr.isatty():
        note(f"{label}...")
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bars:
        task = bars.add_task(label, total=None)
        yield lambda done, total: bars.update(task, completed=done, total=total)


def with_wait_shown(pieces: Iterator[str]) -> Iterator[str]:
    """On a terminal, a bar pulses until the first piece: the driver may have shaders to compile."""
    if sys.stderr.isatty():
        with progress("Reading the prompt"):
            first = next(pieces, "")
        yield first
    yield from pieces


def stdin() -> Any:
    if sys.stdin is None:
        raise VkcoreError("Standard input is closed, so there is no prompt to read. Pipe one in.")
    return sys.stdin


def read_prompt(path: Path | None) -> str:
    """A file's text, or for None that of stdin, without its BOM and final line ends, and with LF for the others."""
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
            # Bytes that are not UTF-8 get through, so that the turns ahead of them are answered before the refusal.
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
