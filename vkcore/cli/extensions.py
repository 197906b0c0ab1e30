"""Commands that plugins add through the entry-point group `vkcore.commands`."""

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
    """One command's name, with each distribution that claims it. More than one is a fault."""

    name: str
    loaders: dict[str, Callable[[], Command]] = field(default_factory=dict)

    @cached_property
    def problem(self) -> str:
        """Why the command cannot run, or "". Imports it."""
        if len(self.loaders) > 1:
            return "more than one package adds it"
        try:
            # Typer reads the parameters only when it builds the whole program, which one bad command would stop.
            trial = typer.Typer()
            trial.command(self.name)(self._load())
            typer.main.get_command(trial)
        except (Exception, SystemExit) as error:
            return f"{type(error).__name__}: {first_line(error)}"
        return ""

    def add_to(self, app: typer.Typer) -> None:
        if not self.problem:
            app.command(self.name)(self._load())
            return
        owners = " or ".join(self.loaders)

        def refuse() -> None:
            raise VkcoreError(f"Command {self.name} is broken: {self.problem}. Reinstall or uninstall {owners}.")

        anything = {"ignore_unknown_options": True, "allow_extra_args": True}
        app.command(self.name, help="Broken: run it to see why.", context_settings=anything)(refuse)

    def _load(self) -> Command:
        return next(iter(self.loaders.values()))()


def installed() -> dict[str, Extension]:
    """By name, not yet imported."""
    import importlib_metadata

    found: dict[str, Extension] = {}
    for entry in importlib_metadata.entry_points(group="vkcore.commands"):
        assert entry.dist is not None
        found.setdefault(entry.name, Extension(entry.name)).loaders[entry.dist.name] = entry.load
    return dict(sorted(found.items()))
