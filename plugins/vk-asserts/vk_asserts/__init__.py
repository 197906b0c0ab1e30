"""Checks a model's asserts without splitting its GPU partitions. Asserts on sizes and integers need no dispatch."""

from collections.abc import Iterator
from typing import Any

from vk_asserts import checks
from vk_asserts.checks import CHECK, COMPARE, COMPARISONS, RELATIONS, REQUIRE, SCALAR
from vk_asserts.flags import assert_on_tensors
from vk_asserts.wording import spell
from vkcore.plugin import Ephemeral, Graph, HostOp, Node, OpImpl, OpSchema, Pass, PassContext, ResizeFn, Value, hookimpl

VKCORE_API = 1
METADATA = "aten._assert_tensor_metadata.default"
RANGES = ("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
TENSORS = ("aten._assert_async.default", "aten._assert_async.msg")


def drop_metadata_asserts(graph: Graph, context: PassContext) -> int:
    """Removes asserts that tracing has proved. Each is one more reader of a tensor, which would block its fusion."""
    nodes = [node for node in graph.find(METADATA, SCALAR) if node.op == METADATA or _bounds_an_offset(node["self"])]
    for node in nodes:
        graph.remove(node)
    return len(nodes)


def _bounds_an_offset(condition: Any) -> bool:
    """Whether this is export's assert that a view's offset into its storage is not negative, which always holds."""
    comparison = condition.made_by("sym.ge") if isinstance(condition, Value) else None
    if comparison is None or comparison["right"] != 0 or not isinstance(comparison["left"], Value):
        return False
    return bool(comparison["left"].made_by("aten.sym_storage_offset.default"))


def lower_asserts(graph: Graph, context: PassContext) -> int:
    """Turns asserts into checks. It runs in the last phase, so that other passes can still read bounds from them."""
    nodes = graph.find(SCALAR, *RANGES, *TENSORS)
    for node in nodes:
        if node.op == SCALAR:
            _lower_scalar(graph, node)
        elif node.op in RANGES:
            _lower_range(graph, node)
        else:
            condition, text = node["self"], node.named.get("assert_msg", "a tensor must be nonzero")
            is_on_gpu = condition.producer and context.impl(condition.producer)
            graph.edit(
                node, op=REQUIRE if is_on_gpu else CHECK, args={"condition": condition, "text": text.rstrip(".")}
            )
    return len(nodes)


def _lower_scalar(graph: Graph, node: Node) -> None:
    condition, text = node["self"], node["assert_msg"]
    text = spell(condition, graph) if text.startswith("Runtime assertion failed") else text.rstrip(".")
    if isinstance(condition, Value) and (comparison := condition.made_by(*COMPARISONS)):
        relation = comparison.op.removeprefix("sym.")
        graph.edit(node, op=COMPARE, args=comparison.named | {"relation": relation, "text": text})
    else:
        graph.edit(node, op=CHECK, args={"condition": condition, "text": text})


def _lower_range(graph: Graph, node: Node) -> None:
    number, low, high = node["size"], node["min"], node["max"]
    bounds: dict[str, Any] = {"ge": 0 if low is None and node.op == RANGES[1] else low, "le": high}
    for relation, bound in bounds.items():
        if bound is not None:
            text = f"{spell(number, graph)} {RELATIONS[relation]} {bound}"
            args = {"relation": relation, "left": number, "right": bound, "text": text}
            graph.insert(Node(COMPARE, args, (), scope=node.scope))
    graph.remove(node)


@hookimpl
def vk_partition_support() -> Iterator[Ephemeral]:
    yield from map(Ephemeral, (METADATA, SCALAR, *RANGES, *TENSORS, *COMPARISONS))


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("drop_metadata_asserts", drop_metadata_asserts, phase="simplify")
    yield Pass("assert_on_tensors", assert_on_tensors, phase="simplify", before=["host_reads"])
    yield Pass("lower_asserts", lower_asserts, phase="finalize")


@hookimpl
def vk_op_impl() -> Iterator[HostOp | OpImpl | OpSchema]:
    yield OpSchema(CHECK, ("condition", "text"))
    yield OpSchema(COMPARE, ("relation", "left", "right", "text"))
    yield OpSchema(REQUIRE, ("condition", "text"))
    yield HostOp(CHECK, checks.check)
    yield HostOp(COMPARE, checks.check_comparison)
    yield OpImpl(REQUIRE, checks.build_require)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(REQUIRE, checks.resize_require)
