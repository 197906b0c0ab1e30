"""The page that `vkcore inspect --html` writes, in a real browser."""

import shutil
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import vkcore
from vkcore.program.graph import Node

MARKUP = """</title></svg></script>"'><img src=x onerror=alert(1)>&amp;"""
BRANCHES = 30


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))

    def forward(self, x):
        x = self.layers(x)
        return {MARKUP: torch.cat([x.repeat(1, count).softmax(1) for count in range(2, BRANCHES + 2)], 1)}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert path, "These tests need Chromium on PATH. On Debian: apt install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def wide():
    program = vkcore.compile(Wide(), (torch.ones(3, 4),), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    program.graph.find("aten.cat.default")[0].scope = MARKUP
    program.graph.find("aten.linear.default")[1]["weight"].producer.source.name = MARKUP + "weight"
    return program


@pytest.fixture
def opened(cli, browser):
    """Opens a program's page offline. The test fails if the page reports an error or asks for anything else."""
    page, complaints, requests = browser.new_page(offline=True, viewport={"width": 1200, "height": 700}), [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def open_page(program):
        program.save("model.vkp")
        assert cli("inspect", "model.vkp", "--html", "page.html").status == 0
        page.goto(Path("page.html").resolve().as_uri())
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return page

    yield open_page
    page.close()
    assert not complaints and len(requests) == 1


def is_inside(inner, outer):
    a, b = inner.bounding_box(), outer.bounding_box()
    return all(b[at] <= a[at] and a[at] + a[size] <= b[at] + b[size] for at, size in (("x", "width"), ("y", "height")))


def test_a_wide_graph_opens_whole_and_zooms_about_the_pointer(opened, wide):
    page = opened(wide)
    view, picture, card = page.locator("#view"), page.locator("svg"), page.locator("g", has_text="softmax").nth(15)
    assert float(picture.get_attribute("width")) > 3000 and is_inside(picture, view)
    before = card.bounding_box()
    page.mouse.move(before["x"], before["y"])
    page.keyboard.down("Control")
    for _ in range(4):
        page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    page.wait_for_function("document.querySelector('svg').getBoundingClientRect().width > 2500")
    zoomed = card.bounding_box()
    assert zoomed["x"] == pytest.approx(before["x"], abs=8) and zoomed["width"] > 3 * before["width"]

    page.mouse.move(800, 600)
    page.mouse.down()
    page.mouse.move(700, 600)
    page.mouse.up()
    assert card.bounding_box()["x"] == pytest.approx(zoomed["x"] - 100, abs=1)
    page.get_by_label("Zoom out").click()
    assert card.bounding_box()["width"] < zoomed["width"]
    page.get_by_text("Fit width").click()
    assert is_inside(picture, view)
    page.set_viewport_size({"width": 500, "height": 700})
    page.wait_for_function("document.querySelector('svg').getBoundingClientRect().width <= 500")


def test_search_steps_through_matches_and_finds_folded_layers(opened, wide):
    page = opened(wide)
    search, found, chosen = page.get_by_label("Search"), page.locator("#found"), page.locator("g.chosen")
    search.fill("SOFTMAX")
    expect(found).to_have_text(f"1 of {BRANCHES}")
    search.press("Shift+Enter")
    expect(found).to_have_text(f"{BRANCHES} of {BRANCHES}")
    assert is_inside(chosen, page.locator("#view")) and chosen.bounding_box()["height"] > 40
    search.fill("layers.2 linear")
    expect(found).to_have_text("1 of 1")
    expect(page.locator("#about")).to_contain_text("gives float32[batch, 4]")
    search.fill("(.*")
    expect(found).to_have_text("No match")
    expect(page.locator("#details")).to_be_hidden()


def test_a_click_explains_an_op_and_leads_on_and_names_stay_text(opened, wide):
    page = opened(wide)
    page.locator("g", has_text="aten.cat").click()
    expect(page.locator("#about")).to_contain_text(MARKUP)
    expect(page.locator("#sources button")).to_have_count(BRANCHES)
    page.locator("#readers button").click()
    expect(page.locator("#about")).to_contain_text(f"{MARKUP} float32[batch, ")
    page.get_by_label("Search").fill(MARKUP + "weight")
    expect(page.locator("g.chosen")).to_contain_text("linear")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1


def test_a_graph_of_thousands_of_ops_with_far_edges(opened):
    program = vkcore.compile(torch.nn.Softmax(0), (torch.ones(3),))
    graph, (first,) = program.graph, program.graph.nodes
    values = [first.output]
    for number in range(3000):
        args = (values[-1], values[number // 2], 1)
        node = Node("aten.add.Tensor", args, (values[-1].like(),), scope=f"step{number}", place="gpu", plugin="vk-aten")
        values.append(graph.append(node).output)
    graph.outputs = values[-1:]
    page = opened(program)
    page.get_by_label("Search").fill("step2998")
    assert is_inside(page.locator("g.chosen"), page.locator("#view"))
    page.locator("#sources button").last.click()
    expect(page.locator("#about")).to_contain_text("step1498")
    assert is_inside(page.locator("g.chosen"), page.locator("#view"))
    assert Path("page.html").stat().st_size < 3000 * 1000
