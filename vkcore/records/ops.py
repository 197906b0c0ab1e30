"""The records that say how an op reaches the GPU, and how it runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from vkcore.kernel.features import Features
from vkcore.kernel.formula import Expr
from vkcore.program.dtypes import GPU_DTYPES
from vkcore.program.graph import Node
from vkcore.program.op_names import position_of
from vkcore.records.bounds import BoundRule


@dataclass(frozen=True)
class Decomposition:
    """Replace an ATen op while tracing: by `function`, or, if that is None, by PyTorch's own decomposition.

    Ops outside Core ATen are decomposed by default, unless a plugin implements them or `function` returns
    NotImplemented.

    With `early`, `function` runs as soon as the model calls the op, before export works out its result. That is for an
    op of which export would fix a dynamic size. It gets the arguments as the model wrote them.
    """

    op: str
    function: Callable[..., Any] | None = None
    _: KW_ONLY
    early: bool = False


@dataclass(frozen=True)
class Ephemeral:
    """An op that is needed only while compiling, because a pass of the same plugin removes or replaces it.

    `PassContext.refusal` counts it as supported, and no kernel is ever chosen for it. If a node of it is still there
    after the last pass, it runs on the host. If that needs PyTorch, the report names the plugin.
    """

    op: str


@dataclass(frozen=True)
class Refusal:
    """Keep nodes of an ATen op off the GPU whenever `reason(node)` returns a reason."""

    op: str
    reason: Callable[[Node], str | None]


@dataclass(frozen=True, eq=False)
class OpImpl:
    """How an op runs on the GPU.

    `build(call, *args)` describes dispatches through `call` and returns the result: a Tensor, a sequence of them, or
    None for `call.output()`. It runs once for each set of input shapes, never for each call of the model.

    `packs`, `live_ints`, `half_args` and `feature_args` refer to arguments by name or by position. In an OpImpl that
    the registry hands out, such as the result of `PassContext.impl`, they always hold positions.
    """

    op: str
    build: Callable[..., Any]
    _: KW_ONLY
    # A user can turn a named implementation off with `disable=["plugin:name"]`.
    name: str = ""
    # Every tensor argument and result must have one of these dtypes.
    dtypes: Collection[str] = GPU_DTYPES
    # Returns a reason to refuse a node, or None. It is asked when compiling, and again when loading, without torch.
    accepts: Callable[[Node], str | None] | None = None
    # Says whether a device can run this kernel. The op then needs a second implementation that every device can run.
    requires: Callable[[Features], bool] | None = None
    priority: int = 0
    # These arguments must be constants. Each is passed through its function once, at load, on its way to the GPU.
    packs: Mapping[Any, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)
    # When one of these integers is dynamic it arrives as a 0-dim int64 tensor, so a new value needs no new recording.
    live_ints: Collection[Any] = ()
    # These may be stored as float16 under precision="fp16". "epilogue" stands for the operands of the epilogue.
    half_args: Collection[Any] = ()
    # True if the results only rearrange the elements of the first argument.
    is_view: bool = False
    # Gives an elementwise op's meaning, from its node and its arguments, in which each tensor is an Expr.
    # It returns None for a node that no formula describes.
    formula: Callable[..., Expr | None] | None = None
    # True if `build` applies `call.epilogue` to the first result.
    takes_epilogue: bool = False
    # Marks the op as a projection of its first argument's last axis. Each of these arguments has one row for each
    # output feature, or is None. Such an op must apply `call.norm` to its first argument, and take paired epilogues.
    feature_args: Collection[Any] = ()
    # Gives a Bound of the first result before any epilogue, from the node and a function that bounds an argument.
    # Views and ops with a formula need none.
    bound: BoundRule | None = None
    # True if `build` stays fast when `call.exceeds_half` is set, by using `call.scaled_halves` on its first argument.
    scales_rows: bool = False
    # True if `build` applies `call.norm` and paired epilogues as a projection does, although it has no `feature_args`.
    projects: bool = False


def with_positions(impl: OpImpl) -> OpImpl:
    """`impl` with each name of an argument replaced by that argument's position."""

    def positions(arguments: Collection[Any]) -> tuple[Any, ...]:
        # "epilogue" and "norm" stand for what was fused into the node, and are not arguments.
        return tuple(
            position_of(impl.op, item) if isinstance(item, str) and item not in ("epilogue", "norm") else item
            for item in arguments
        )

    fields: dict[str, Any] = {}
    for name in ("packs", "live_ints", "half_args", "feature_args"):
        given = getattr(impl, name)
        if given and (found := positions(given)) != tuple(given):
            fields[name] = dict(zip(found, given.values(), strict=True)) if name == "packs" else found
    return replace(impl, **fields) if fields else impl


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

    Tensor arguments have `shape`, `rank` and `dtype`. Raise ValueError for arguments that do not fit together: a file
    may hold any arguments at all, and the shaders trust whatever this function accepts.
    """

    op: str
    function: Callable[..., Any]
