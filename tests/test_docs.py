"""The documentation's examples run, its quotations are true, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from vkcore.cli import main

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(?:<!-- from (\S+) -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# Other pages' commands install, download or measure. .ci/run runs the README's.
PAGES_WITH_COMMANDS = {"api.md", "writing-a-plugin.md"}


def blocks(page):
    return BLOCK.findall(page.read_text("utf-8"))


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def with_examples():
    """Recipes use real models."""
    pages = [page for page in PAGES if any(language == "python" for _, language, _ in blocks(page))]
    return [pytest.param(page, marks=[pytest.mark.hub] * (page.parent.name == "recipes")) for page in pages]


@each(with_examples())
def test_examples_run(page, tmp_path, monkeypatch, install):
    monkeypatch.chdir(tmp_path)
    if page.name == "writing-a-plugin.md":
        package = install("vk-snake", None, "[vkcore]\nvk-snake = vk_snake")
        shutil.copytree(ROOT / "examples/vk-snake/vk_snake", package, dirs_exist_ok=True)
        monkeypatch.syspath_prepend(package.parent)
        monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=":")
    if page.name == "transcribe.md":
        shutil.copy(ROOT / "plugins/vk-transcribe/tests/speech/hello.mp3", tmp_path)
        monkeypatch.setenv("VKCORE_CHECK", "0")  # The encoder is large for a software driver.
    if page.name == "embed.md":
        monkeypatch.setenv("VKCORE_CHECK", "0")
    names = {"__name__": "example"}
    for quoted, language, text in blocks(page):
        if language == "python" and not quoted:
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh" and page.name in PAGES_WITH_COMMANDS:
            for command in re.findall(r"^vkcore (.*)", text, re.MULTILINE):
                with pytest.raises(SystemExit) as stop:
                    main(shlex.split(command, comments=True))
                assert not stop.value.code, command


@each([page for page in PAGES if any(quoted for quoted, _, _ in blocks(page))])
def test_quotations_match_their_files(page):
    for quoted, _, text in blocks(page):
        assert not quoted or text in (ROOT / quoted).read_text("utf-8"), quoted


@each([*PAGES, *sorted(ROOT.glob("*/vk-*/README.md"))])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
