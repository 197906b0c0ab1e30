"""The graph that passes rewrite, files hold and the runtime runs. No op in it changes its arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from vkcore.program import op_names, spill
from vkcore.program.dtypes import NAMES


@dataclass(frozen=True)
class Dim:
    """A size or integer that is known only when the model is called. Equal expressions are equal sizes."""

    expr: str
    # Its value at the example inputs, or None if it depends on the elements of a tensor.
    example: int | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.expr


Shape = tuple[int | Dim, ...]


@dataclass(eq=False, repr=False)
class Value:
    """A tensor or a Python scalar. For a scalar, `is_scalar` is set and `dtype` is "int", "float" or "bool"."""

    dtype: str
    shape: Shape = ()
    name: str = ""
    # A constant's elements, or a mutable buffer's initial ones. Floats may be held in a narrower type than `dtype`.
    data: np.ndarray | None = None
    mutable: bool = False
    is_scalar: bool = False
    size: Dim | None = None  # The symbolic size that an integer scalar equals.
    producer: Node | None = None
    users: dict[Node, None] = field(default_factory=dict)  # The nodes that read it, as an ordered set.

    @staticmethod
    def constant(data: np.ndarray, name: str = "", dtype: str | None = None) -> Value:
        return Value(dtype or NAMES[data.dtype], tuple(data.shape), name, spill.kept(data))

    @property
    def is_constant(self) -> bool:
        return self.data is not None and not self.mutable

    @property
    def rank(self) -> int:
        return len(self.shape)

    def like(self, *, shape: Sequence[int | Dim] | None = None, dtype: str | None = None) -> Value:
        """A new value of this type, to be an output of a new node."""
        new_shape = self.shape if shape is None else tuple(shape)
        return Value(dtype or self.dtype, new_shape, self.name, is_scalar=self.is_scalar, size=self.size)

    def made_by(self, *ops: str) -> Node | None:
        """The node that produces this value, if it is one of `ops` and has no norm or epilogue fused into it."""
        node = self.producer
        return node if node and node.op in ops and not (node.norm or node.epilogue) else None

    def __repr__(self) -> str:
        return f"{self.name or '%'}: {self.dtype}" + ("" if self.is_scalar else str(list(self.shape)))


class Norm(NamedTuple):
    """An RMS norm over the last axis that a kernel applies to its first argument."""

    weight: Any  # A vector as long as that axis, or None.
    eps: float


class Epilogue(NamedTuple):
    """A formula that a kernel applies to its result before storing it.

    The formula's input 0 is the result and inputs 2 onward are `operands`. If `paired`, inputs 0 and 1 are the even
    and odd elements of the result's last axis, which comes out half as long.
    """

    steps: tuple[Any, ...]
    operands: tuple[Any, ...] = ()
    paired: bool = False


@dataclass(eq=False, repr=False)
class Node:
    """One op. Its arguments are Values, Python literals and tuples of them.

    `node["dim"]` gives an argument by name, and `args` holds all of them in order. A node may also be made from a
    mapping of names to arguments. An ATen op has PyTorch's names and order, with defaults filled in and dtypes as
    strings, but without the arguments for device, layout, memory format, pinning and generator. Any other op has the
    names that its OpSchema gives.
    """

    op: str
    args: Any
    outputs: tuple[Value, ...]
    norm: Norm | None = None
    epilogue: Epilogue | None = None
    scope: str = ""  # The path of the module that it came from.
    place: str = ""  # Where it runs: "gpu", "host" or "cpu". The partitioner sets this and the next two.
    plugin: str = ""  # The plugin that runs it.
    reason: str = ""  # Why it runs on the CPU, if it does.
    exceeds_half: bool = False  # Under precision="fp16", an activation that it reads may be too large for float16.

    def __post_init__(self) -> None:
        if type(self.args) is not tuple and isinstance(self.args, Mapping):
            self.args = op_names.in_order(self.op, self.args)

    def __getitem__(self, name: str) -> Any:
        return self.args[op_names.position_of(self.op, name)]

    @property
    def named(self) -> dict[str, Any]:
        """Every argument by name, in order."""
        return dict(zip(op_names.argument_names(self.op), self.args, strict=True))

    @property
    def source(self) -> Any:
        """The first argument, whatever its name: the tensor that a view rearranges or that a projection reads."""
        return self.args[0]

    def copy(self, **fields: Any) -> Node:
        """A new node, in no graph, that differs from this one in the given fields.

        `args` may be a mapping of only those arguments that change. If `op` changes too, the new op's other arguments
        come from this node's arguments of the same names. `source` replaces the first argument. Unless `outputs` is
        given the copy shares this node's, which suits a question to `PassContext.impl` but not `Graph.insert`.
        """
        if isinstance(fields.get("args"), Mapping):
            op, changes = fields.get("op", self.op), fields["args"]
            is_complete = changes.keys() >= set(op_names.argument_names(op))  # Then this node's op needs no names.
            fields["args"] = op_names.in_order(op, changes if is_complete else self._shared_with(op) | dict(changes))
        if "source" in fields:
            fields["args"] = (fields.pop("source"), *tuple(fields.get("args", self.args))[1:])
        return replace(self, **fields)

    def _shared_with(self, op: str) -> dict[str, Any]:
        return {name: arg for name, arg in self.named.items() if name in op_names.argument_names(op)}

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def inputs(self) -> list[Value]:
        return list(values_in((self.args, self.norm, self.epilogue)))

    def __repr__(self) -> str:
        return f"{', '.join(map(repr, self.outputs))} = {self.op}{self.args}"


def values_in(arg: Any) -> Iterator[Value]:
    if isinstance(arg, Value):
        yield arg
    elif isinstance(arg, tuple | list):
        for item in arg:
            if isinstance(item, Value):
                yield item
            elif isinstance(item, tuple | list):
                yield from values_in(item)


def map_values(arg: Any, function: Callable[[Value], Any]) -> Any:
    """`arg` with `function` applied to each Value in it. Lists become tuples."""
    if isinstance(arg, Value):
        return function(arg)
    if isinstance(arg, tuple | list):
        items = [map_values(item, function) for item in arg]
        return type(arg)(*items) if isinstance(arg, Norm | Epilogue) else tuple(items)
    return arg


class Graph:
    """Nodes, with the values that enter and leave.

    Add nodes in any order: `nodes` sorts them. Nodes whose results nobody reads are dropped after each pass;
    a node with no outputs is a check, and stays until it is removed.
    """

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.updates: dict[Value, Value] = {}  # The value of each mutable buffer or mutated input after the call.
        self._ranks: dict[Node, float] = {}  # These keep the traced order where dependencies leave a choice.

    @property
    def nodes(self) -> list[Node]:
        """Every node, producers first."""
        order: list[Node] = []
        done: dict[Node, bool] = {}
        for root in sorted(self._ranks, key=self._ranks.__getitem__):
            stack = [root]
            while stack:
                node = stack[-1]
                if node not in done:
                    done[node] = False
                    producers = [value.producer for value in node.inputs if value.producer]
                    if any(done.get(producer) is False for producer in producers):
                        raise ValueError(f"the graph has a cycle through {node.op}")
                    stack += [producer for producer in reversed(producers) if producer not in done]
                elif not done[stack.pop()]:
                    done[node] = True
                    order.append(node)
        return order

    def find(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]

    def __contains__(self, node: Node) -> bool:
        return node in self._ranks

    def __len__(self) -> int:
        return len(self._ranks)

    def newest(self, count: int) -> list[Node]:
        """The last `count` nodes to be inserted, oldest first."""
        return list(islice(reversed(self._ranks), count))[::-1]

    def insert(self, node: Node, rank: float = math.inf) -> Node:
        node.args = map_values(node.args, lambda value: value)
        self._ranks[node] = rank
        for value in node.outputs:
            value.producer = node
        for value in node.inputs:
            value.users[node] = None
        return node

    def append(self, node: Node) -> Node:
        """Insert `node` after all others."""
        return self.insert(node, len(self._ranks))

    def add(self, op: str, args: Iterable[Any], output: Value) -> Value:
        """Insert a node with one output, a fresh Value such as `x.like()`, and return that output.

        `args` is a sequence, or a mapping by name.
        """
        return self.insert(Node(op, args if isinstance(args, Mapping) else tuple(args), (output,))).output

    def reorder(self, nodes: Iterable[Node]) -> None:
        """Fix the order of all nodes."""
        self._ranks = {node: rank for rank, node in enumerate(nodes)}

    def edit(self, node: Node, **fields: Any) -> None:
        """Change a node's `op`, `args`, `source`, `norm` or `epilogue` in place. They are given as to `Node.copy`."""
        changed = node.copy(**fields)
        self._unlink(node)
        vars(node).update(vars(changed))
        self.insert(node, self._ranks[node])

    def replace(self, old: Value, new: Value) -> None:
        """Make every reader of `old` read `new`."""

        def swap(value: Value) -> Value:
            return new if value is old else value

        for node in list(old.users):
            if node is not new.producer:
                node.args, node.norm, node.epilogue = map_values((node.args, node.norm, node.epilogue), swap)
                new.users[node] = old.users.pop(node)
        if self.leaves(old):
            self.outputs = [swap(value) for value in self.outputs]
            self.updates = {target: swap(value) for target, value in self.updates.items()}
        if old.producer and new.producer:
            new.producer.scope = new.producer.scope or old.producer.scope
            self._ranks[new.producer] = min(self._ranks[new.producer], self._ranks[old.producer])

    def remove(self, node: Node) -> None:
        """Remove a node whose results are unused, along with the nodes that only it needed."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node in self._ranks:
                self._unlink(node)
                del self._ranks[node]
                pending += [value.producer for value in node.inputs if value.producer and self._dead(value.producer)]

    def remove_dead(self) -> None:
        for node in list(self._ranks):
            if self._dead(node):
                self.remove(node)

    def leaves(self, value: Value) -> bool:
        """Whether `value` is returned, or becomes a buffer's next value."""
        return value in self.outputs or value in self.updates.values()

    def sole_user(self, value: Value) -> Node | None:
        """The one node that reads `value`, if nothing else needs it."""
        return next(iter(value.users)) if len(value.users) == 1 and not self.leaves(value) else None

    def unflattened(self, x: Value, result: Value, reshapes: Collection[str]) -> tuple[Value, Value]:
        """An op's input and result, or those outside the reshapes that flatten their leading axes and restore them."""
        flatten, restore = x.made_by(*reshapes), self.sole_user(result)
        if flatten and restore and restore.op in reshapes:
            whole = flatten.source
            if whole.shape[-1:] == x.shape[-1:] and restore.output.shape == (*whole.shape[:-1], result.shape[-1]):
                return whole, restore.output
        return x, result

    def values(self) -> list[Value]:
        """Every value in use, each before its first reader."""
        used = [value for node in self.nodes for value in (*node.inputs, *node.outputs)]
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs, *self.updates, *self.updates.values()]))

    def _dead(self, node: Node) -> bool:
        return bool(node.outputs) and not any(value.users or self.leaves(value) for value in node.outputs)

    def _unlink(self, node: Node) -> None:
        for value in node.inputs:
            value.users.pop(node, None)

    def __str__(self) -> str:
        return "\n".join([*map(repr, self.nodes), f"return {self.outputs}"])
