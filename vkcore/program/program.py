"""A compiled model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vkcore.program import file_format
from vkcore.program.contents import Contents
from vkcore.program.report import Report


@dataclass(eq=False, repr=False)
class Program(Contents):
    """What `vkcore.compile` returns and `vkcore.load` runs. Its public members are `report`, `methods` and `save`."""

    near_misses: dict[str, str] = field(default_factory=dict)  # not saved
    is_from_file: bool = False  # a file is not trusted, so its CPU ops run in another process

    @cached_property
    def report(self) -> Report:
        """What runs where, and why, summed over all the methods."""
        rewrites = {plugin.name: plugin.rewrites for plugin in self.plugins if plugin.rewrites}
        others = [method.graph for method in self.other_methods]
        return Report.of(self.graph, rewrites, self.notes, self.near_misses, bool(self.plugins), *others)

    @property
    def methods(self) -> dict[str, Program]:
        """Each method by name, as a program of its own."""
        return {method.name: replace(self, **method._asdict(), other_methods=()) for method in self.compiled_methods}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.vkp` file. If that fails, a file already at `path` is left whole."""
        file_format.save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (file_format.to_bytes(self),), {"is_from_file": self.is_from_file}


def from_bytes(content: Any, name: str = "The program") -> Program:
    """The program in the bytes of a `.vkp` file. Its weights are views of `content`, and errors call it `name`."""
    return Program(**vars(file_format.parse(content, name)))
