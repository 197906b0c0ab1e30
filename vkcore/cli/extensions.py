"""Commands that plugins add through the entry-point group `vkcore.commands`.

An entry is a function, or a `typer.Typer` whose commands become subcommands.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import typer

from vkcore.errors import VkcoreError, first_line

Command = Callable[..., Any]


@dataclass
class Extension:
    """One command's name, with each distribution that claims it. It cannot run if there are several."""

    name: str
    loaders: dict[str, Callable[[], Command]] = field(default_factory=dict)

    @cached_property
    def problem(self) -> str:
        """Why the command cannot run, or an empty string if it can. Reading this imports the command."""
        if len(self.loaders) > 1:
            return "more than one package adds it"
        try:
            # Build the command alone now. Otherwise a bad parameter of its own would later break every command.
            trial = typer.Typer()
            self._register(trial)
            typer.main.get_command(trial)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {first_line(error)}"
        return ""

    def add_to(self, app: typer.Typer) -> None:
        if not self.problem:
            self._register(app)
            return
        owners = " or ".join(self.loaders)

        def refuse() -> None:
            raise VkcoreError(f"Command {self.name} is broken: {self.problem}. Reinstall or uninstall {owners}.")

        anything = {"ignore_unknown_options": True, "allow_extra_args": True}
        app.command(self.name, help="Broken: run it to see why.", context_settings=anything)(refuse)

    def _register(self, app: typer.Typer) -> None:
        command = next(iter(self.loaders.values()))()
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=self.name)
        else:
            app.command(self.name)(command)


def installed() -> dict[str, Extension]:
    """The commands that plugins add, by name. None of them is imported yet."""
    import importlib_metadata

    found: dict[str, Extension] = {}
    for entry in importlib_metadata.entry_points(group="vkcore.commands"):
        assert entry.dist is not None
        found.setdefault(entry.name, Extension(entry.name)).loaders[entry.dist.name] = entry.load
    return dict(sorted(found.items()))
