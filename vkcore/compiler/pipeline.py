"""The steps from a traced model to a Program."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vkcore.compiler.canonical import canonicalize
from vkcore.compiler.capture.tracing import Traced
from vkcore.compiler.importer.derived_bounds import drop_derived_bounds
from vkcore.compiler.importer.guards import add_guards
from vkcore.compiler.importer.importer import import_program
from vkcore.compiler.partitioner import partition
from vkcore.compiler.patterns.search import apply_patterns
from vkcore.compiler.precision import store_as_half
from vkcore.compiler.snapshot import snapshot_data
from vkcore.errors import VkcoreError, first_line
from vkcore.program.graph import Graph
from vkcore.program.op_names import Trait
from vkcore.program.program import PluginUse, Program
from vkcore.program.validate import validate
from vkcore.registry.context import PassContext
from vkcore.registry.registry import Registry


def build_program(
    traced: Traced, registry: Registry, precision: str, fallback: bool, options: Mapping[str, Any]
) -> Program:
    graph, signature, sizes = import_program(traced)
    notes = traced.notes + add_guards(graph, traced, signature, sizes)
    drop_derived_bounds(graph)
    context = PassContext(precision, options, registry)
    canonicalize(graph, registry.ops_with(Trait.RESHAPE))
    rewrites = _run_phase("simplify", graph, registry, context)
    if rewrites:
        canonicalize(graph, registry.ops_with(Trait.RESHAPE))
    matched, near_misses = apply_patterns(graph, registry, sizes)
    rewrites += matched + _run_phase("rewrite", graph, registry, context) + _run_phase("fuse", graph, registry, context)
    if precision == "fp16":
        store_as_half(graph, context)
    rewrites += _run_phase("finalize", graph, registry, context)
    partition(graph, registry)

    program = Program(
        graph,
        signature,
        precision,
        _uses(graph, registry, rewrites),
        registry.disabled,
        (*notes, *context._notes),
        near_misses,
    )
    if not fallback and program.report.cpu_ops:
        causes = "; ".join(f"{op} ({', '.join(reasons)})" for op, reasons in program.report.reasons.items())
        raise VkcoreError(
            f"These ops cannot run on the GPU: {causes}. Install a plugin for them, or pass fallback=True."
        )
    snapshot_data(graph)
    try:
        validate(program)
    except ValueError as error:
        raise VkcoreError(f"Compiling gave a malformed program: {error}. Disable plugins to find the cause.") from error
    return program


def _run_phase(phase: str, graph: Graph, registry: Registry, context: PassContext) -> Counter[str]:
    counts: Counter[str] = Counter()
    for plugin, item in registry.passes:
        if item.phase == phase:
            try:
                counts[plugin] += item.run(graph, context) or 0
                graph.remove_dead()
            except VkcoreError:
                raise
            except Exception as error:
                raise VkcoreError(
                    f"Pass {item.name} of {plugin} failed: {first_line(error)}. Pass disable=['{plugin}:{item.name}']."
                ) from error
    return +counts


def _uses(graph: Graph, registry: Registry, rewrites: Counter[str]) -> tuple[PluginUse, ...]:
    roles = dict.fromkeys(registry.plugins, "compile")
    placed = {(node.op, node.plugin, node.place) for node in graph.nodes if node.place != "cpu"}
    roles |= {plugin: "optional" for op, _, _ in placed for plugin, _ in registry.impls[op]}
    roles |= {registry.schemas[op][0]: "optional" for op, _, _ in placed if op in registry.schemas}
    roles |= {plugin: "needed" for _, plugin, _ in placed}
    roles |= {registry.resizer(plugin, op)[0]: "needed" for op, plugin, place in placed if place == "gpu"}
    return tuple(PluginUse(name, registry.plugins[name].version, role, rewrites[name]) for name, role in roles.items())
