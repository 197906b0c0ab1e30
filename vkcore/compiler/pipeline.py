"""The stages from a model to a Program."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from vkcore.compiler.canonical import canonicalize, widens_codes
from vkcore.compiler.capture.tracing import trace
from vkcore.compiler.evaluation import Evaluator
from vkcore.compiler.importer.derived_bounds import drop_derived_bounds
from vkcore.compiler.importer.guards import add_guards
from vkcore.compiler.importer.importer import import_program
from vkcore.compiler.importer.sizes import Sizes
from vkcore.compiler.methods import DynamicBuffers, Example, MethodCall, attributes_as_buffers
from vkcore.compiler.partitioner import partition
from vkcore.compiler.patterns.search import apply_patterns
from vkcore.compiler.shared_buffers import mark_shared_buffers, store_as_half_everywhere
from vkcore.compiler.snapshot import snapshot_data
from vkcore.errors import VkcoreError, first_line
from vkcore.program.contents import CompiledMethod, PluginUse
from vkcore.program.graph import Graph, Value
from vkcore.program.op_names import DEQUANTIZE, Trait
from vkcore.program.packed_weight import PackedWeight
from vkcore.program.program import Program
from vkcore.program.validate import validate
from vkcore.records import PassContext
from vkcore.registry.registry import Registry


@dataclass
class Pipeline:
    """One compile. Each stage is done for all the methods before the next begins, as they share their buffers."""

    registry: Registry
    precision: str
    options: Mapping[str, Any]
    progress: Callable[[str], object]
    rewrites: Counter[str] = field(default_factory=Counter)  # by plugin
    near_misses: dict[str, str] = field(default_factory=dict)
    advice: str = ""  # a likely cure, for the refusal of a program that needs the CPU

    def __post_init__(self) -> None:
        self.evaluator = Evaluator(self.registry)
        self.context = PassContext(self.precision, self.options, self.registry, self.progress, self.evaluator)

    def run(self, model: Any, examples: Mapping[str, Example], dynamic_buffers: DynamicBuffers) -> Program:
        is_alone = len(examples) == 1
        with nullcontext() if is_alone else attributes_as_buffers(model):
            calls = {name: MethodCall(model, name, item, dynamic_buffers, is_alone) for name, item in examples.items()}
            methods, sizes = zip(*(self._capture(name, call) for name, call in calls.items()), strict=True)
        self.evaluator.methods = methods
        graphs = [method.graph for method in methods]
        mark_shared_buffers(graphs)
        self.progress("matching patterns")
        for graph, own_sizes in zip(graphs, sizes, strict=True):
            self._simplify(graph)
            self._match_patterns(graph, own_sizes)
        self.progress("rewriting")
        for graph in graphs:
            self._run_passes("rewrite", graph)
            self._run_passes("fuse", graph)
        if self.context.precision == "fp16":
            store_as_half_everywhere(graphs, self.context)
        self.progress("partitioning")
        for graph in graphs:
            self._run_passes("finalize", graph)
            partition(graph, self.registry)
        (name, graph, signature), *others = methods
        return Program(
            graph,
            signature,
            self.context.precision,
            self._plugin_uses(graphs),
            self.registry.disabled,
            tuple(self.context._notes),
            name,
            tuple(others),
            near_misses=self.near_misses,
        )

    def finish(self, program: Program, fallback: bool) -> Program:
        """Refuse the program, or give it its own copy of the weights."""
        if not fallback and program.report.cpu_ops:
            causes = "; ".join(f"{op} ({', '.join(reasons)})" for op, reasons in program.report.reasons.items())
            cure = self.advice or "Install a plugin for them, or pass fallback=True."
            raise VkcoreError(f"These ops cannot run on the GPU: {causes}. {cure}")
        self.progress("copying weights")
        snapshot_data([method.graph for method in program.compiled_methods])
        try:
            validate(program)
        except ValueError as error:
            raise VkcoreError(
                f"Compiling gave a malformed program: {error}. Disable plugins to find the cause."
            ) from error
        return program

    def _capture(self, name: str, call: MethodCall) -> tuple[CompiledMethod, Sizes]:
        example = call.example
        traced = trace(call.module, example.args, example.kwargs, example.dynamic_shapes, self.registry, self.progress)
        self.advice = self.advice or traced.advice
        graph, signature, sizes = import_program(traced)
        for note in traced.notes + add_guards(graph, traced, signature, sizes):
            self.context.note(note)
        drop_derived_bounds(graph)
        return CompiledMethod(name, graph, call.unwrap(graph, signature)), sizes

    def _simplify(self, graph: Graph) -> None:
        reshapes = self.registry.ops_with(Trait.RESHAPE)
        canonicalize(graph, reshapes, keep_codes=True)
        changes = self._run_passes("simplify", graph)
        if changes or any(map(widens_codes, graph.nodes)):
            canonicalize(graph, reshapes)
        if self._widen_packed_weights(graph) + self._run_passes("lower", graph):
            canonicalize(graph, reshapes)

    def _widen_packed_weights(self, graph: Graph) -> int:
        """Replaces with floats each packed weight that no plugin can read. Returns how many there were."""
        count = 0
        for node in graph.find(DEQUANTIZE):
            if self.context.refusal(node) and (weight := PackedWeight.of_node(node)):
                graph.replace(node.output, Value.constant(weight.dequantize(), node["codes"].name))
                self.context.note("Packed weights were widened to floats: no enabled plugin has kernels for them.")
                count += 1
        return count

    def _match_patterns(self, graph: Graph, sizes: Sizes) -> None:
        matched, near_misses = apply_patterns(graph, self.registry, sizes)
        self.rewrites += matched
        self.near_misses |= near_misses

    def _run_passes(self, phase: str, graph: Graph) -> int:
        """Returns how many changes the passes of that phase made."""
        before = self.rewrites.total()
        for plugin, item in self.registry.passes:
            if item.phase == phase:
                try:
                    self.rewrites[plugin] += item.run(graph, self.context) or 0
                    graph.remove_dead()
                except VkcoreError:
                    raise
                except Exception as error:
                    cure = f"Pass disable=['{plugin}:{item.name}']."
                    raise VkcoreError(f"Pass {item.name} of {plugin} failed: {first_line(error)}. {cure}") from error
        return self.rewrites.total() - before

    def _plugin_uses(self, graphs: list[Graph]) -> tuple[PluginUse, ...]:
        registry = self.registry
        roles = dict.fromkeys(registry.plugins, "compile")
        placed = {(node.op, node.plugin, node.place) for graph in graphs for node in graph.nodes if node.place != "cpu"}
        roles |= {plugin: "optional" for op, _, _ in placed for plugin, _ in registry.impls[op]}
        roles |= {registry.schemas[op][0]: "optional" for op, _, _ in placed if op in registry.schemas}
        roles |= {plugin: "needed" for _, plugin, _ in placed}
        roles |= {registry.resizer(plugin, op)[0]: "needed" for op, plugin, place in placed if place == "gpu"}
        versions = {name: plugin.version for name, plugin in registry.plugins.items()}
        return tuple(PluginUse(name, versions[name], role, self.rewrites[name]) for name, role in roles.items())
