"""`vkcore compile`."""

import ast
import importlib
import inspect
import logging
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Annotated, Any

import typer

import vkcore
from vkcore.cli.output import printable, size_text
from vkcore.cli.parameters import check_target
from vkcore.errors import VkcoreError, first_line

_OWN_ARGUMENTS = inspect.signature(vkcore.compile).parameters.keys() - {"options"}


def compile_model(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A .pt2 file from torch.export.save.")],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: MODEL, ending in .vkp.")] = None,
    precision: Annotated[str, typer.Option(metavar="fp32|fp16", help="How weights are stored.")] = "fp32",
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An option that a plugin declares. Repeatable.")
    ] = None,
    plugin: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Use only these plugins. Repeatable.")
    ] = None,
    disable: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out a plugin, or a PLUGIN:FEATURE. Repeatable.")
    ] = None,
    fallback: Annotated[bool, typer.Option(help="Leave to PyTorch the ops that no plugin takes.")] = True,
    modules: Annotated[
        list[str] | None,
        typer.Option("--import", metavar="MODULE", help="Import this first, for its torch.library ops. Repeatable."),
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Run the example inputs, and name the first op that departs from eager.")
    ] = False,
) -> None:
    """Compile an exported PyTorch model to a .vkp file.

    PyTorch unpickles parts of a .pt2 file, which can run code: compile only files that you trust.
    """
    if not model.is_file():
        raise VkcoreError(f"There is no file {model}. Write one with torch.export.save.")
    output = output or model.with_suffix(".vkp")
    check_target(output, model)
    settings = dict(map(_parse_option, option or ()))
    settings |= {"precision": precision, "plugins": plugin or None, "disable": disable or (), "fallback": fallback}
    exported = _read_exported(model, modules or [])
    program = vkcore.compile(exported, **settings)
    program.save(output)
    print(printable(program.report))
    print(f"Wrote {output} ({size_text(output.stat().st_size)}).")
    if compare:
        from vkcore.testing import first_departure

        if departure := first_departure(exported, **settings):
            raise VkcoreError(printable(departure))
        print("It matches eager at the example inputs.")


def _parse_option(text: str) -> tuple[str, Any]:
    name, equals, content = text.partition("=")
    if not equals or not name.isidentifier() or name in _OWN_ARGUMENTS:
        raise VkcoreError(f"--option takes NAME=VALUE, with a name that `vkcore plugins` lists, not {text!r}.")
    try:
        return name, ast.literal_eval(content)
    except (ValueError, TypeError, SyntaxError):
        return name, content


def _read_exported(path: Path, modules: list[str]) -> Any:
    if not zipfile.is_zipfile(path):
        raise VkcoreError(f"{path} is not a .pt2 file. Write one with torch.export.save.")
    try:
        import torch
    except ImportError as error:
        raise VkcoreError("Compiling needs PyTorch. Install torch 2.11 or later.") from error
    sys.path.append("")
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise VkcoreError(f"Cannot import {module}: {first_line(error)}. Install it.") from error
    # PyTorch logs the real cause with a traceback, and then raises a vague one.
    logger = logging.getLogger("torch.export")
    causes: list[BaseException] = []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return False

    logger.addFilter(keep_cause)
    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        cause = causes[0] if causes else error
        sentence = first_line(cause.__cause__ or cause).partition(". ")[0].rstrip(".")
        raise VkcoreError(
            f"PyTorch cannot read {path}: {sentence}. "
            "Write it with torch.export.save, and pass --import for any module that defines its ops or output classes."
        ) from error
    finally:
        logger.removeFilter(keep_cause)
