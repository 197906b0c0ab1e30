"""What runs where, and why."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from vkcore.program.graph import Graph, Node, Value
from vkcore.program.op_names import reported_name


def is_cpu_op(node: Node) -> bool:
    """Whether PyTorch runs it. Arithmetic on Python scalars is no CPU op, wherever it runs."""
    return node.place == "cpu" and not node.op.startswith("sym.")


def stages(graph: Graph) -> list[tuple[bool, list[Node]]]:
    """The runs of a partitioned graph's nodes, each with whether it is on the GPU."""
    return [(on_gpu, list(run)) for on_gpu, run in groupby(graph.nodes, lambda node: node.place == "gpu")]


def describe(node: Node) -> str:
    """A node as an error message names it."""
    return node.op + (f" in {node.scope}" if node.scope else "")


def describe_type(value: Value) -> str:
    return value.dtype if value.is_scalar else f"{value.dtype}{list(value.shape)}"


@dataclass(frozen=True)
class Report:
    partitions: int  # GPU partitions
    ops: dict[str, int]  # ops on the GPU, after all rewrites
    cpu_ops: dict[str, int]  # ops left to PyTorch
    rewrites: dict[str, int]  # graph rewrites, by plugin
    reasons: dict[str, list[str]]  # why each of `cpu_ops` is there
    notes: tuple[str, ...]  # what the compiler and plugins had to say, such as a layer left unquantized
    near_misses: dict[str, str]  # where each "plugin:pattern" that almost matched stopped; not kept in files

    @staticmethod
    def of(
        graph: Graph,
        rewrites: dict[str, int],
        notes: tuple[str, ...],
        near_misses: dict[str, str],
        has_plugins: bool,
        *others: Graph,
    ) -> Report:
        """`others` are the graphs of a program's further methods."""
        graphs = (graph, *others)
        nodes = [node for graph in graphs for node in graph.nodes]
        left = [node for node in nodes if is_cpu_op(node)]
        reasons: dict[str, list[str]] = {}
        for op, reason in dict.fromkeys((node.op, node.reason) for node in left):
            reasons.setdefault(op, []).append(reason)
        return Report(
            partitions=sum(on_gpu for graph in graphs for on_gpu, _ in stages(graph)),
            ops=dict(Counter(reported_name(node.op) for node in nodes if node.place == "gpu")),
            cpu_ops=dict(Counter(node.op for node in left)),
            rewrites=rewrites,
            reasons=reasons,
            near_misses=near_misses,
            notes=notes if has_plugins else ("No plugin is enabled, so everything runs in PyTorch.", *notes),
        )

    def __str__(self) -> str:
        on_gpu, on_cpu = sum(self.ops.values()), sum(self.cpu_ops.values())
        sections = {
            "On the GPU": [f"{count:5} {op}" for op, count in sorted(self.ops.items())],
            "On the CPU, in PyTorch": [
                f"{count:5} {op}: {'; '.join(self.reasons[op])}" for op, count in sorted(self.cpu_ops.items())
            ],
            "Rewrites": [f"{count:5} {plugin}" for plugin, count in sorted(self.rewrites.items())],
            "Notes": [f"  {note}" for note in self.notes],
        }
        lines = [f"GPU partitions: {self.partitions}. Ops: {on_gpu} on the GPU, {on_cpu} on the CPU."]
        for title, rows in sections.items():
            lines += [f"{title}:", *rows] if rows else []
        return "\n".join(lines)
