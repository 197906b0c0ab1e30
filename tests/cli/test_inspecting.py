import re
from html.parser import HTMLParser
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
import torch

import vkcore
from vkcore.cli.viewer import layout
from vkcore.cli.viewer.folding import fold
from vkcore.program.graph import Node, Value

MARKUP = "<img src=x>[bold]&"


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)

    def forward(self, x, first):
        return self.linear(x).relu() + first.flip(0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(Block() for _ in range(5))
        self.register_buffer("calls", torch.zeros(3))

    def forward(self, x):
        self.calls += 1
        first = x
        for layer in self.layers:
            x = layer(x, first)
        return {MARKUP: x.double().sin()}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "<b>.vkp"
    shapes = [{0: torch.export.Dim("n", min=3, max=40)}]
    vkcore.compile(Model(), (torch.ones(4, 16),), dynamic_shapes=shapes).save(path)
    return path


def test_inspect_shows_signature_partitions_fusions_memory_and_reasons(cli, program):
    text = cli("inspect", program, "--measure").out
    for expected in [
        r"input +x +float32\[n, 16\][\s\S]*size +n +from 3 to 40",
        rf"output +{re.escape(MARKUP)} +float64",
        r"GPU 1 .*\n +PyTorch +2 ",
        r"5 +aten.linear.default \+ epilogue +vk-aten",
        r"aten.sin.default +.*float64",
        r"weights +5.3 KiB\n +mutable buffers +12 B",
        r"with activations +\d",
    ]:
        assert re.search(expected, text), expected


def test_page_is_self_contained_folded_and_keeps_names_as_text(cli, program):
    assert cli("inspect", program, "--html", "page.html").status == 0
    page = Page(Path("page.html").read_text("utf-8"))
    assert "svg" in page.tags and not page.tags & {"img", "link", "b"}
    assert not page.attributes & {"src", "href"}
    assert page.texts.count("linear + epilogue") == page.texts.count("\u00d75") == 1
    assert {MARKUP, "<b>.vkp", "vk-aten", "PyTorch, on the CPU"} <= set(page.texts)


def test_inspect_refuses_mistakes(cli, program):
    Path("empty.vkp").touch()
    assert "not a .vkp" in cli("inspect", "empty.vkp").refusal()
    assert "Cannot open" in cli("inspect", ".").refusal()
    assert "replace an input" in cli("inspect", program, "--html", program).refusal()


def test_folding_takes_layers_in_turns_and_in_nests_but_not_unlike_ones():
    def folded(scoped_ops):
        nodes = [Node(op, (), (Value("float32"),), scope=scope) for scope, op in scoped_ops]
        return [(".".join(item.scope).replace("\u2013", "-"), len(item.members)) for item in fold(nodes)]

    assert folded((str(at), op) for at, op in enumerate("xabababy")) == [("0", 1), ("1-5", 3), ("2-6", 3), ("7", 1)]
    assert folded((f"s.{outer}.l.{inner}", "a") for outer in range(2) for inner in range(3)) == [("s.0-1.l.0-2", 6)]


def test_layout_overlaps_nothing_and_keeps_every_edge():
    random, boxes = Random(0), []
    for _ in range(60):
        boxes.append(layout.Box(random.randint(40, 200), random.sample(boxes, min(len(boxes), random.randint(0, 3)))))
    edges = {box: list(box.sources) for box in boxes}
    for row in layout.place(boxes):
        assert all(left.x + left.width / 2 < right.x - right.width / 2 for left, right in pairwise(row))
        assert all(source.row == box.row - 1 for box in row for source in box.sources)

    def origin(box):
        return box if box.width else origin(box.sources[0])

    assert {box: list(map(origin, box.sources)) for box in boxes} == edges


def test_a_deep_layout_does_not_drift_sideways():
    boxes = [layout.Box(100), layout.Box(100)]
    for _ in range(300):
        mask, x = boxes[0], boxes[-1]
        left, right = layout.Box(100, [x]), layout.Box(100, [x])
        both = layout.Box(100, [left, right])
        masked = layout.Box(100, [both, mask])
        boxes += [left, right, both, masked, layout.Box(100, [masked, x])]
    assert max(box.x for row in layout.place(boxes) for box in row) < 600


def test_layout_grows_with_the_edges_however_long_they_are():
    boxes = [layout.Box(50)]
    for _ in range(2000):
        boxes.append(layout.Box(50, list(dict.fromkeys([boxes[-1], boxes[0]]))))
    last = layout.Box(50, boxes[1:])
    assert sum(map(len, layout.place([*boxes, last]))) < 3 * len(boxes)
    assert len(last.sources) == layout.LONGEST_LANE + 1 and len(last.sources + last.far_sources) == 2000
    assert not any(box.far_sources for box in boxes)
