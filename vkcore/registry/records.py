"""The records that hooks return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from vkcore.program.dtypes import GPU_DTYPES

if TYPE_CHECKING:
    import numpy as np

    from vkcore.kernel.features import Features
    from vkcore.kernel.formula import Expr
    from vkcore.program.graph import Graph, Node, Value
    from vkcore.registry.context import Match, PassContext

# Patterns are matched between the first two phases; half storage is chosen between the last two.
PHASES = ("simplify", "rewrite", "fuse", "finalize")


@dataclass(frozen=True)
class Decomposition:
    """Replace an ATen op while tracing: by `function`, or with None by PyTorch's own decomposition of it.

    Ops outside Core ATen are decomposed by default, unless a plugin implements them or `function` returns
    NotImplemented.
    """

    op: str
    function: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Ephemeral:
    """An op that is needed only while compiling: a pass of the same plugin removes or replaces it by the end.

    Until then `PassContext.refusal` counts it as supported. No kernel is ever chosen for it. One that is
    left runs on the host, and if that takes PyTorch the report names the plugin.
    """

    op: str


@dataclass(frozen=True)
class Refusal:
    """Keep nodes of an ATen op off the GPU whenever `reason(node)` returns a reason."""

    op: str
    reason: Callable[[Node], str | None]


@dataclass(frozen=True)
class Pattern:
    """A computation to replace wherever a graph holds it.

    `function` is plain PyTorch and returns one tensor. `example` has an item for each of its parameters: a shape for
    a float tensor, `(shape, dtype)` for another tensor, or a number, found nowhere else in the function, that stands
    for any literal. Sizes are free: at each candidate the function is traced again at the sizes found there, and
    then every literal must agree.

    `replace` is the name of an op that takes the function's arguments, or a function from the Match to the new
    Value. `check` returns a reason to leave a match alone. A match is also left alone if no kernel takes the result.
    """

    name: str
    function: Callable[..., Any]
    example: Sequence[Any]
    replace: str | Callable[[Match], Value]
    _: KW_ONLY
    check: Callable[[Match], str | None] | None = None
    priority: int = 0  # higher is matched first; then larger patterns


@dataclass(frozen=True)
class Pass:
    """A rewrite of the whole graph. `run` returns how many changes it made.

    Passes run by phase, then by `before` and `after` (names of passes, which may be absent), then by name.
    `options` maps the keyword arguments that it adds to `vkcore.compile` to their defaults.
    """

    name: str
    run: Callable[[Graph, PassContext], int]
    _: KW_ONLY
    phase: str = "rewrite"
    before: Collection[str] = ()
    after: Collection[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OpImpl:
    """How an op runs on the GPU.

    `build(call, *args)` describes dispatches through `call` and returns the result: a Tensor, a sequence of them, or
    None for `call.output()`. It runs once for each set of input shapes, never for each call of the model.
    """

    op: str
    build: Callable[..., Any]
    _: KW_ONLY
    name: str = ""  # for `disable=["plugin:name"]`
    dtypes: Collection[str] = GPU_DTYPES  # allowed for every tensor argument and result
    accepts: Callable[[Node], str | None] | None = None  # returns a reason to refuse; asked at compile and at load
    requires: Callable[[Features], bool] | None = None  # then the op also needs an implementation without this
    priority: int = 0
    # Arguments, by position, that must be constants and that the op packs itself, once, at load.
    packs: Mapping[int, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    # Integer arguments that arrive as 0-dim int64 tensors when dynamic, so a new value needs no new recording.
    live_ints: Collection[int] = ()
    # Arguments that lose nothing by being stored as float16 under precision="fp16"; "epilogue" for its operands.
    half_args: Collection[int | str] = ()
    is_view: bool = False  # its results only rearrange the elements of argument 0
    # An elementwise op's meaning, from its node and its arguments with Exprs for tensors; None if it has none there.
    formula: Callable[..., Expr | None] | None = None
    takes_epilogue: bool = False  # it applies `call.epilogue` to its first result
    # Marks a projection of argument 0's last axis: these arguments have one row for each output feature, or are None.
    # Such an op applies `call.norm` to argument 0, and takes paired epilogues.
    feature_args: Collection[int] = ()


@dataclass(frozen=True, eq=False)
class HostOp:
    """An op that runs in Python on every call, outside the GPU partitions. `run` gets scalars and NumPy arrays."""

    op: str
    run: Callable[..., Any]
    _: KW_ONLY
    name: str = ""
    accepts: Callable[[Node], str | None] | None = None
    priority: int = 0


@dataclass(frozen=True)
class ResizeFn:
    """`function(*args)` returns the op's output shape, or a list of shapes for several outputs.

    Tensor arguments have `shape`, `rank` and `dtype`. Shaders trust what passes here, and a file may hold any
    arguments at all, so raise ValueError for those that do not fit together.
    """

    op: str
    function: Callable[..., Any]
