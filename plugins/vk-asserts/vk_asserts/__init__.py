"""Asserts never split a partition, and those on sizes and integers cost no dispatch."""

from collections.abc import Iterator
from typing import Any

from vk_asserts import checks
from vk_asserts.checks import CHECK, COMPARE, RELATIONS, REQUIRE
from vk_asserts.wording import spell
from vkcore.plugin import Ephemeral, Graph, HostOp, Node, OpImpl, Pass, PassContext, ResizeFn, Value, hookimpl

VKCORE_API = 1
METADATA = "aten._assert_tensor_metadata.default"
SCALAR = "aten._assert_scalar.default"
RANGES = ("aten.sym_constrain_range.default", "aten.sym_constrain_range_for_size.default")
TENSORS = ("aten._assert_async.default", "aten._assert_async.msg")
COMPARISONS = tuple(f"sym.{relation}" for relation in RELATIONS)


def drop_metadata_asserts(graph: Graph, context: PassContext) -> int:
    """Tracing proved these, and as second readers of a tensor they would block its fusion."""
    nodes = [node for node in graph.find(METADATA, SCALAR) if node.op == METADATA or _bounds_an_offset(node.args[0])]
    for node in nodes:
        graph.remove(node)
    return len(nodes)


def _bounds_an_offset(condition: Any) -> bool:
    """Export asserts that a view's offset into its storage is not negative, which none is."""
    comparison = condition.made_by("sym.ge") if isinstance(condition, Value) else None
    if comparison is None or comparison.args[1] != 0 or not isinstance(comparison.args[0], Value):
        return False
    return bool(comparison.args[0].made_by("aten.sym_storage_offset.default"))


def lower_asserts(graph: Graph, context: PassContext) -> int:
    """Last of all, so that every other pass sees the asserts that bound its integers."""
    nodes = graph.find(SCALAR, *RANGES, *TENSORS)
    for node in nodes:
        if node.op == SCALAR:
            _lower_scalar(graph, node)
        elif node.op in RANGES:
            _lower_range(graph, node)
        else:
            condition, text = node.args[0], node.args[1] if len(node.args) > 1 else "a tensor must be nonzero"
            is_on_gpu = condition.producer and context.impl(condition.producer)
            graph.edit(node, op=REQUIRE if is_on_gpu else CHECK, args=(condition, text.rstrip(".")))
    return len(nodes)


def _lower_scalar(graph: Graph, node: Node) -> None:
    condition, text = node.args
    text = spell(condition, graph) if text.startswith("Runtime assertion failed") else text.rstrip(".")
    if isinstance(condition, Value) and (comparison := condition.made_by(*COMPARISONS)):
        graph.edit(node, op=COMPARE, args=(comparison.op.removeprefix("sym."), *comparison.args, text))
    else:
        graph.edit(node, op=CHECK, args=(condition, text))


def _lower_range(graph: Graph, node: Node) -> None:
    number, low, high = node.args
    bounds: dict[str, Any] = {"ge": 0 if low is None and node.op == RANGES[1] else low, "le": high}
    for relation, bound in bounds.items():
        if bound is not None:
            text = f"{spell(number, graph)} {RELATIONS[relation]} {bound}"
            graph.insert(Node(COMPARE, (relation, number, bound, text), (), scope=node.scope))
    graph.remove(node)


@hookimpl
def vk_partition_support() -> Iterator[Ephemeral]:
    yield from map(Ephemeral, (METADATA, SCALAR, *RANGES, *TENSORS, *COMPARISONS))


@hookimpl
def vk_pass() -> Iterator[Pass]:
    yield Pass("drop_metadata_asserts", drop_metadata_asserts, phase="simplify")
    yield Pass("lower_asserts", lower_asserts, phase="finalize")


@hookimpl
def vk_op_impl() -> Iterator[HostOp | OpImpl]:
    yield HostOp(CHECK, checks.check)
    yield HostOp(COMPARE, checks.check_comparison)
    yield OpImpl(REQUIRE, checks.build_require)


@hookimpl
def vk_resize_fn() -> Iterator[ResizeFn]:
    yield ResizeFn(REQUIRE, checks.resize_require)
