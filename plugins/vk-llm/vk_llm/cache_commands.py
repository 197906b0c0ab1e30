"""`vkcore cache list` and `vkcore cache remove`.

`vkcore --help` imports this module, so modules that are slow to import are imported inside the commands.
"""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from vk_llm import console
from vk_llm.commands import Quantize
from vk_llm.file_source import file_name
from vkcore import VkcoreError

cache = typer.Typer(help="List or remove compiled language models.", no_args_is_help=True)


@dataclass(frozen=True)
class _Cached:
    """One folder of the cache."""

    folder: Path
    model: str
    quantize: str
    contexts: list[range]
    size: int
    precisions: list[str]
    calibrate: bool
    lora: str | None

    def is_named(self, name: str) -> bool:
        return self.model in (name, os.path.realpath(os.path.expanduser(name)), file_name(name))

    @property
    def options(self) -> str:
        flags = [*["--calibrate"] * self.calibrate, *([f"--lora {self.lora}"] if self.lora else [])]
        return " ".join([", ".join(self.precisions), *flags]).strip()


@cache.command("list")
def list_models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the compiled models, with the contexts that each serves and its size on disk."""
    from rich.filesize import decimal

    from vk_llm import entries

    found = [item for item in _cached() if item.size]
    if as_json:
        fields = [
            {
                "model": item.model,
                "quantize": item.quantize,
                "contexts": [[span[0], span[-1]] for span in item.contexts],
            }
            | {"bytes": item.size, "folder": str(item.folder)}
            | {"precisions": item.precisions, "calibrate": item.calibrate, "lora": item.lora}
            for item in found
        ]
        print(json.dumps(fields, indent=2))
        return
    rows = [
        (item.model, item.quantize, _contexts_text(item.contexts), decimal(item.size), item.options) for item in found
    ]
    if rows:
        rows.insert(0, ("model", "quantize", "contexts", "size", "options"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            console.show("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    total = decimal(sum(item.size for item in found)) if found else "No compiled models are"
    console.note(f"{total} in {entries.root()}.")


@cache.command()
def remove(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="As `vkcore cache list` shows them.")
    ] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="Remove only what was compiled with this.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every model.")] = False,
) -> None:
    """Remove compiled models. The files that they were compiled from stay."""
    from rich.filesize import decimal

    from vk_llm import entries

    if bool(models) == everything:
        raise VkcoreError("Give either the models to remove, or --all.")
    found = [item for item in _cached() if quantize in (None, item.quantize)]
    for name in models or ():
        if not any(item.is_named(name) for item in found):
            detail = f" with --quantize {quantize}" if quantize else ""
            raise VkcoreError(f"The cache does not hold {name}{detail}. `vkcore cache list` shows what it holds.")
    for item in found:
        if everything or any(map(item.is_named, models or ())):
            with entries.locked(item.folder):
                for path in (*item.folder.glob("*.entry"), *item.folder.glob("*.vkp")):
                    path.unlink()
                shutil.rmtree(item.folder, ignore_errors=True)  # some systems cannot delete a lock that is held
            if item.size:
                console.note(f"Removed {item.model} ({item.quantize}, {decimal(item.size)}).")


def _cached() -> list[_Cached]:
    from vk_llm import entries

    found = []
    for folder in entries.root().glob("*-*-*"):
        if folder.is_symlink() or not folder.is_dir():
            continue
        try:
            label = json.loads((folder / entries.LABEL).read_bytes())
            model, quantize = str(label["model"]), str(label["quantize"])
        except (OSError, ValueError, LookupError, TypeError):  # older versions wrote no label
            label, (model, quantize, _) = {}, folder.name.rsplit("-", 2)
        programs = list(folder.glob("*.vkp"))
        contexts = sorted(set(filter(None, map(entries.contexts_of, programs))), key=lambda span: span.start)
        precisions = sorted(set(filter(None, map(entries.precision_of, programs))))
        size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
        extras = bool(label.get("calibrate")), label.get("lora")
        found.append(_Cached(folder, model, quantize, contexts, size, precisions, *extras))
    return sorted(found, key=lambda item: (item.model, item.quantize))


def _contexts_text(contexts: list[range]) -> str:
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in contexts) or "none"
