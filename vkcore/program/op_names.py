"""The names of ops' arguments, and the traits that tell a pass what an op means. Nothing here imports torch."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from vkcore.errors import VkcoreError

ATEN_LISTING = Path(__file__).with_name("aten_arguments.txt")
CAST = "aten._to_copy.default"
DEQUANTIZE = "vkcore.dequantize.default"  # gives the float32 matrix that a packed weight stands for
ATEN_RESHAPES = frozenset(
    {
        "aten.view.default",
        "aten._unsafe_view.default",
        "aten.unsqueeze.default",
        "aten.squeeze.dim",
        "aten.squeeze.dims",
        "aten.squeeze.default",
    }
)
# Arithmetic on sizes and other Python scalars is spelled "sym.add" and so on. These take `left` and `right`.
_BINARY_SCALAR_OPS = "add sub mul truediv floordiv mod pow min max and or eq ne lt le gt ge"


class Trait(Enum):
    """A promise about what an op computes. A pass looks for the trait, so it need not know the op's name.

    RESHAPE: the result holds the elements of the first argument, in the same row-major order and the same dtype.

    ROTARY_EMBEDDING: the op turns the first `rotated` elements of the last axis of `x`, pair by pair, by the angles
    whose cosines and sines are `cos` and `sin`, and copies the rest. A pair is two neighbours if `interleaved`, and
    otherwise two elements that lie `rotated / 2` apart. The tables broadcast against the other axes of `x`, and their
    last axis has one entry for each pair or for each element.

    RMS_NORM: the op gives `x / sqrt(mean(x * x) + eps) * weight`, with the mean over the last axis. `weight` is a
    vector as long as that axis, or None.

    PACKABLE_WEIGHT: the op multiplies its input by rows of the float matrix `weight`. A pass may replace that argument
    with a packed weight, which the op's plugin then reads without unpacking it.

    PREFERS_MATRIX: the op computes each row of its result from the same row of its first argument, and is best given
    those rows as a matrix. None of its other arguments depends on how the rows are arranged.
    """

    RESHAPE = "reshape"
    ROTARY_EMBEDDING = "rotary embedding"
    RMS_NORM = "RMS norm"
    PACKABLE_WEIGHT = "packable weight"
    PREFERS_MATRIX = "prefers a matrix"


_TRAIT_ARGUMENTS = {
    Trait.ROTARY_EMBEDDING: ("x", "cos", "sin", "interleaved", "rotated"),
    Trait.RMS_NORM: ("x", "weight", "eps"),
    Trait.PACKABLE_WEIGHT: ("weight",),
}


@dataclass(frozen=True)
class OpSchema:
    """Names the arguments of a plugin's own op, in order, and declares the op's traits.

    With it, `node["weight"]` reads an argument, and an OpImpl may refer to arguments by name. ATen ops need none,
    as they have PyTorch's names. Several plugins may declare the same op if they agree.
    """

    op: str
    arguments: Sequence[str]
    _: KW_ONLY
    traits: Collection[Trait] = ()

    def __post_init__(self) -> None:
        names = tuple(self.arguments)
        is_text = all(isinstance(name, str) for name in names)
        if isinstance(self.arguments, str) or not is_text or len(set(names)) < len(names):
            raise VkcoreError(f"The arguments of {self.op} must be a list of distinct names, not {self.arguments!r}.")
        if (known := _built_in().get(self.op, names)) != names:
            raise VkcoreError(f"The arguments of {self.op} are already named {', '.join(known)}. Use those names.")
        for trait in self.traits:
            if not isinstance(trait, Trait):
                raise VkcoreError(f"{self.op} has the unknown trait {trait!r}. Use members of vkcore.plugin.Trait.")
            if missing := [name for name in _TRAIT_ARGUMENTS.get(trait, ()) if name not in names]:
                raise VkcoreError(f"{self.op} has the trait {trait.name}, so it needs arguments named {missing}.")
        object.__setattr__(self, "arguments", names)
        object.__setattr__(self, "traits", frozenset(self.traits))


# An op's name is unique in a process, as it is in PyTorch, so a node finds its arguments' names without a registry.
_declared: dict[str, tuple[str, ...]] = {}


def declare(schema: OpSchema) -> None:
    """Let nodes of this op give their arguments by name from now on."""
    _declared[schema.op] = tuple(schema.arguments)


@cache
def aten_arguments() -> dict[str, tuple[str, ...]]:
    """The names of each ATen op's arguments, as a node holds them."""
    table: dict[str, tuple[str, ...]] = {}
    for line in ATEN_LISTING.read_text("utf-8").splitlines():
        if not line.startswith("#"):
            arguments, ops = (tuple(part.split()) for part in line.split(":"))
            table |= {f"aten.{op}" if "." in op else f"aten.{op}.default": arguments for op in ops}
    return table


@cache
def _built_in() -> dict[str, tuple[str, ...]]:
    scalar_ops = {f"sym.{name}": ("left", "right") for name in _BINARY_SCALAR_OPS.split()}
    return aten_arguments() | scalar_ops | {DEQUANTIZE: ("codes", "scales", "table", "format")}


def reported_name(op: str) -> str:
    """The name that a user sees. `name/variant` is an op of its own to plugins, but is reported as `name`."""
    return op.partition("/")[0]


def argument_names(op: str) -> tuple[str, ...]:
    names = _built_in().get(op, _declared.get(op))
    if names is None:
        raise VkcoreError(f"The arguments of {op} have no names. Return an OpSchema for it from vk_op_impl.")
    return names


def position_of(op: str, name: str) -> int:
    names = argument_names(op)
    if name not in names:
        raise VkcoreError(f"{op} has no argument named {name!r}. Use one of: {', '.join(names)}.")
    return names.index(name)


def in_order(op: str, named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The op's arguments as a tuple. `named` must hold every one of them, and nothing else."""
    for name in named:
        position_of(op, name)
    names = argument_names(op)
    if missing := [name for name in names if name not in named]:
        raise VkcoreError(f"A node of {op} lacks the arguments {', '.join(missing)}. Give all of: {', '.join(names)}.")
    return tuple(named[name] for name in names)
