"""Parameters that several commands share."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vkcore.errors import VkcoreError

if TYPE_CHECKING:
    from vkcore.program.program import Program

ProgramPath = Annotated[Path, typer.Argument(metavar="PROGRAM", help="A .vkp file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUTS",
        help=".npy files, in order; .npz or .safetensors files, by name; NAME=FILE.npy; or NAME=NUMBER.",
    ),
]
Device = Annotated[str | None, typer.Option(help="An index or part of a name, as `vkcore devices` lists them.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MethodName = Annotated[str | None, typer.Option(metavar="NAME", help="One of the program's methods. Default: forward.")]


def chosen_method(program: Program, name: str | None) -> Program:
    """The method that `--method` names, as a program of its own."""
    from vkcore.program.contents import DEFAULT_METHOD

    methods = program.methods
    if name is None and len(methods) == 1:
        return program
    if (method := methods.get(DEFAULT_METHOD if name is None else name)) is None:
        fault = "has several methods and no forward" if name is None else f"has no method {name!r}"
        raise VkcoreError(f"The program {fault}. Give --method one of: {', '.join(methods)}.")
    return method


def check_target(path: Path, *sources: Path | str) -> None:
    """Refuse, before any slow work, an output that cannot be written or that would replace an input."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise VkcoreError(f"Cannot write {path}: {cause}. Give another path.")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise VkcoreError(f"Writing {path} would replace an input. Give another path.")


def write_text(path: Path, text: str) -> None:
    from vkcore.files import atomic_write

    try:
        with atomic_write(path) as file:
            file.write(text.encode(errors="replace"))
    except OSError as error:
        raise VkcoreError(f"Cannot write {path}: {error.strerror}.") from error
