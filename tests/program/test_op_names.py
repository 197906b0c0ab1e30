"""Nodes give, and take, their arguments by name."""

import runpy
from pathlib import Path

import pytest

from vkcore import VkcoreError
from vkcore.plugin import Graph, Node, OpSchema, Trait, Value
from vkcore.program import op_names

SLICE = "aten.slice.Tensor"


@pytest.fixture
def cut():
    graph, x = Graph(), Value("float32", (4, 6), "x")
    graph.outputs = [graph.add(SLICE, {"step": 1, "end": 5, "start": 2, "dim": 1, "self": x}, x.like(shape=(4, 3)))]
    return graph, graph.nodes[0], x


def test_names_and_positions_agree(cut):
    _, node, x = cut
    assert node.args == (x, 1, 2, 5, 1) and (node["start"], node["end"], node.source) == (2, 5, x)
    assert node.named == {"self": x, "dim": 1, "start": 2, "end": 5, "step": 1}


def test_a_copy_leaves_the_node_alone_and_an_edit_relinks_it(cut):
    graph, node, x = cut
    y = x.like()
    assert node.copy(args={"end": 9}, source=y).args == (y, 1, 2, 9, 1)
    assert node["end"] == 5 and not y.users
    graph.edit(node, args={"self": y, "step": 2})
    assert node.args == (y, 1, 2, 5, 2) and list(y.users) == [node] and not x.users
    graph.edit(node, op="aten.select.int", args={"index": 3})
    assert node.args == (y, 1, 3) and graph.nodes == [node]


def test_a_wrong_name_is_refused_and_changes_nothing(cut):
    graph, node, x = cut
    with pytest.raises(VkcoreError, match=r"no argument named 'axis'.*self, dim, start"):
        node["axis"]
    with pytest.raises(VkcoreError, match="no argument named 'stop'"):
        graph.edit(node, args={"stop": 1})
    with pytest.raises(VkcoreError, match="lacks the arguments start, end, step"):
        Node(SLICE, {"self": x, "dim": 0}, ())
    with pytest.raises(VkcoreError, match="Return an OpSchema"):
        Node("nobody.op", (x,), ())["x"]
    assert node.args == (x, 1, 2, 5, 1) and list(x.users) == [node]


@pytest.mark.parametrize(
    ("op", "arguments", "traits", "cause"),
    [
        ("my.op", "x y", (), "list of distinct names"),
        ("my.op", ["x", "x"], (), "list of distinct names"),
        ("my.op", ["x"], ["reshape"], "unknown trait"),
        ("my.op", ["x", "cos", "sin"], [Trait.ROTARY_EMBEDDING], "interleaved"),
        ("aten.relu.default", ["x"], (), "already named self"),
    ],
)
def test_a_bad_schema_is_refused(op, arguments, traits, cause):
    with pytest.raises(VkcoreError, match=cause):
        OpSchema(op, arguments, traits=traits)


def test_the_listed_names_are_pytorchs():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/aten_arguments.py"))
    installed, listed = script["installed_operators"](), op_names.aten_arguments()
    # Another version of PyTorch has a few other operators, and may have added arguments to private ones.
    public = {op: names for op, names in installed.items() if op in listed and not op.startswith("aten._")}
    assert len(public) > 1000
    assert {op: listed[op] for op in public} == public, "run scripts/aten_arguments.py"
