"""What the compiler hands to passes and patterns."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from vkcore.program.graph import Graph, Node, Value
from vkcore.program.op_names import Trait
from vkcore.records.ops import HostOp, OpImpl


class Choice(NamedTuple):
    """The implementation that runs a node and the plugin that it comes from, or the reason that there is none."""

    impl: OpImpl | HostOp | None
    plugin: str = ""
    reason: str = ""


class EnabledPlugins(Protocol):
    """The questions that a pass may ask about the enabled plugins. The registry answers them."""

    ephemeral: dict[str, str]

    def choose_for_compile(self, node: Node) -> Choice: ...

    def ops_with(self, trait: Trait) -> frozenset[str]: ...


Evaluate = Callable[[Graph, Collection[Value], Any, str], Iterator[tuple[Value, list[Any]]]]


@dataclass
class PassContext:
    precision: str
    options: Mapping[str, Any]  # Every option that a pass declares, with the value given or else its default.
    _registry: EnabledPlugins
    _progress: Callable[[str], object]
    _evaluate: Evaluate
    _notes: list[str] = field(default_factory=list)
    # A pass runs once for each method. What it stores here, under its own name, lasts from one to the next.
    memo: dict[str, Any] = field(default_factory=dict)

    def impl(self, node: Node) -> OpImpl | None:
        """The kernel that would run `node` on any device, or None. The node need not be in the graph yet.

        It is also None if the op's resize function refuses the node's arguments at the example's sizes.
        """
        choice = self._registry.choose_for_compile(node)
        return choice.impl if isinstance(choice.impl, OpImpl) else None

    def refusal(self, node: Node) -> str | None:
        """Why no plugin takes `node`, or None if one does."""
        return None if node.op in self._registry.ephemeral else self._registry.choose_for_compile(node).reason or None

    def ops_with(self, trait: Trait) -> frozenset[str]:
        """The names of all ops that have `trait`, for `graph.find` and `value.made_by`."""
        return self._registry.ops_with(trait)

    def note(self, text: str) -> None:
        """Add a line to the report."""
        if text not in self._notes:
            self._notes.append(text)

    def progress(self, stage: str) -> None:
        """Tell whoever is waiting for `compile` what a slow pass is doing."""
        self._progress(stage)

    def evaluate(
        self, graph: Graph, values: Collection[Value], samples: Any, label: str = "samples"
    ) -> Iterator[tuple[Value, list[Any]]]:
        """Run the graph in PyTorch, and yield each of `values`, producers first, with its array in each sample.

        `samples` lists the arguments of calls, each a tuple or a dict by name. With several methods it is a dict of
        such lists, and nothing is yielded for a method that it leaves out. Errors call it `label`. Every call starts
        from the buffers' first contents. The graph may be edited meanwhile, which does not change what is yielded.

        Call it in the "simplify" phase, since later ones bring ops that PyTorch cannot run.
        """
        return self._evaluate(graph, values, samples, label)


@dataclass(frozen=True)
class Match:
    """Where a pattern was found. `match["x"]` is the Value or literal that its parameter `x` stands for there."""

    graph: Graph
    arguments: Mapping[str, Any]
    output: Value
    _registry: EnabledPlugins

    def __getitem__(self, parameter: str) -> Any:
        return self.arguments[parameter]

    def emit(self, op: str, args: Iterable[Any]) -> Value:
        """Add a node whose result has the type of the matched one. `args` is a sequence, or a mapping by name."""
        return self.graph.add(op, args, self.output.like())

    def ops_with(self, trait: Trait) -> frozenset[str]:
        """The names of all ops that have `trait`, for `value.made_by`."""
        return self._registry.ops_with(trait)
