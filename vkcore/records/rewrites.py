"""The records that rewrite a graph: patterns and passes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from vkcore.program.graph import Graph, Value
from vkcore.records.context import Match, PassContext

# Patterns are matched after "lower". Under precision="fp16", tensors are narrowed to float16 after "fuse".
PHASES = ("simplify", "lower", "rewrite", "fuse", "finalize")


@dataclass(frozen=True)
class Pattern:
    """A computation to replace wherever a graph holds it.

    `function` is plain PyTorch and returns one tensor. `example` has an item for each of its parameters: a shape for
    a float tensor, `(shape, dtype)` for another tensor, or a number. Such a number matches any literal, and must
    appear nowhere else in the function. The example's sizes do not limit what matches: at each candidate the function
    is traced again at the sizes found there, and then every literal must agree.

    `replace` is the name of an op that takes the function's arguments, or a function from the Match to the new
    Value. `check` may return a reason to leave a match alone. A match is also left alone if no kernel takes the
    replacement, or if its resize function refuses the arguments.
    """

    name: str
    function: Callable[..., Any]
    example: Sequence[Any]
    replace: str | Callable[[Match], Value]
    _: KW_ONLY
    check: Callable[[Match], str | None] | None = None
    priority: int = 0  # Patterns of higher priority are matched first. Among equals, larger patterns go first.


@dataclass(frozen=True)
class Pass:
    """A rewrite of the whole graph. `run` returns how many changes it made.

    Passes are ordered by phase, then by `before` and `after`, then by name. `before` and `after` name other passes,
    which need not be installed. `options` maps the keyword arguments that the pass adds to `vkcore.compile` to their
    defaults. Passes may share an option if they give it the same default.
    """

    name: str
    run: Callable[[Graph, PassContext], int]
    _: KW_ONLY
    phase: str = "rewrite"
    before: Collection[str] = ()
    after: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
