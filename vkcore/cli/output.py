"""Tables and sizes for the terminal."""

import sys
from collections.abc import Iterable, Sequence

_PIPE_WIDTH = 200


def printable(text: object) -> str:
    """`text` with control characters made harmless, since names from files and plugins could steer the terminal."""
    return "".join(letter if letter.isprintable() or letter == "\n" else "\ufffd" for letter in str(text))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, unless it has no rows. A column whose name starts with ">" is aligned to the right."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for name in columns:
        table.add_column(name.lstrip(">"), justify="right" if name.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if table.row_count:
        console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
        console.print(Text(printable(title), style="bold"))
        with console.capture() as drawn:
            console.print(table)
        print(*map(str.rstrip, drawn.get().splitlines()), "", sep="\n")


def size_text(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
