"""How a program is called: the nesting of its arguments and results, and the bounds of its dynamic sizes."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vkcore.program.graph import Value

TREE_KINDS = ("leaf", "literal", "tuple", "list", "dict", "namedtuple", "record", "object")


class Tree(NamedTuple):
    """A nest of containers. A "leaf" takes the next graph input or output; a "literal" is fixed at compile time.

    A "record" has both keys and attributes, and an "object" only attributes.
    """

    kind: str
    children: tuple["Tree", ...] = ()
    keys: tuple[Any, ...] = ()  # of a dict, namedtuple, record or object
    # A literal's value, or the name of the class. A record that leaves out the fields that are None has a tuple: the
    # name of the class, and then theirs.
    content: Any = None

    def count_leaves(self) -> int:
        return (self.kind == "leaf") + sum(child.count_leaves() for child in self.children)


class Symbol(NamedTuple):
    """A dynamic size, as the integer scalar that the graph reads."""

    value: Value
    low: int | None
    high: int | None


class Binding(NamedTuple):
    """Says that `inputs[input].shape[axis] == scale * symbols[symbol] + offset`. Axis -1 is an int input itself."""

    input: int
    axis: int
    symbol: int
    scale: int
    offset: int


class BufferSize(NamedTuple):
    """Says that `symbols[symbol]` is a size of mutable buffers, which `load` takes by `name`."""

    name: str
    symbol: int
    default: int


@dataclass(frozen=True)
class Signature:
    parameters: Tree  # a dict, by parameter name
    positions: tuple[str, ...]  # the names that positional arguments take, in order
    results: Tree
    symbols: tuple[Symbol, ...]
    bindings: tuple[Binding, ...]
    buffer_sizes: tuple[BufferSize, ...] = ()

    def shape_by_name(self, buffer: Value) -> tuple[int | str, ...]:
        """A mutable buffer's shape, with the name that `load` knows in place of each dynamic size."""
        names = {self.symbols[size.symbol].value.size: size.name for size in self.buffer_sizes}
        return tuple(dim if isinstance(dim, int) else names[dim] for dim in buffer.shape)
