"""new-plugin and build-shaders."""

import os
import shutil
import tomllib
from pathlib import Path

import pytest

from vkcore.kernel import glsl

needs_glslc = pytest.mark.skipif(not shutil.which(os.environ.get("GLSLC", "glslc")), reason="glslc is not installed")


@pytest.fixture
def shader(cli):
    assert cli("new-plugin", "vk-brand-new").status == 0
    return Path("vk-brand-new/vk_brand_new/shaders/softsign_gate.comp")


def test_new_plugin_passes_its_own_tests_with_no_shader_compiler(shader, python, install):
    project = tomllib.loads(Path("vk-brand-new/pyproject.toml").read_text())["project"]
    ((name, module),) = project["entry-points"]["vkcore"].items()
    package = install(project["name"], None, f"[vkcore]\n{name} = {module}", project["dependencies"])
    shutil.copytree(shader.parent.parent, package, dirs_exist_ok=True)
    result = python("-m", "pytest", "-q", "vk-brand-new", GLSLC="absent")
    assert result.status == 0 and "5 passed" in result.out, result.out
    (package / "shaders" / shader.name).write_text(shader.read_text().replace("1.0 +", "2.0 +"))
    result = python("-m", "pytest", "-q", "vk-brand-new", GLSLC="absent")
    assert result.status == 1 and "passed" not in result.out and "vkcore build-shaders" in result.out, result.out
    assert len((package / "__init__.py").read_text().splitlines()) < 50


@pytest.mark.parametrize("name", ["../up", "a b", "9lives", "vk-$x", "", "json", "class", "numpy", "vk_aten", "VKcore"])
def test_new_plugin_refuses_a_name_that_cannot_work(cli, name):
    assert cli("new-plugin", name).refusal()
    assert not list(Path().iterdir())


def test_new_plugin_overwrites_nothing(cli, shader):
    shader.write_text("mine")
    assert "already exists" in cli("new-plugin", "vk-brand-new").refusal()
    assert shader.read_text() == "mine"


def test_an_edit_is_noticed_and_asks_for_glslc(cli, shader, monkeypatch):
    monkeypatch.setenv("GLSLC", "absent")
    assert cli("build-shaders", "--check").status == cli("build-shaders").status == 0
    shader.write_text(shader.read_text().replace("1.0 +", "2.0 +"))
    assert str(shader) in cli("build-shaders", "--check").refusal()
    assert "needs glslc" in cli("build-shaders").err
    assert "no .comp file" in cli("build-shaders", "vk-brand-new/tests").refusal()


def test_a_core_upgrade_leaves_own_sources_current(shader, tmp_path, monkeypatch):
    library = Path(shutil.copytree(glsl.LIBRARY, tmp_path / "library"))
    (library / "vkcore.glsl").write_text("// newer\n")
    monkeypatch.setattr(glsl, "LIBRARY", library)
    assert glsl.is_current(shader, library=False) and not glsl.is_current(shader)
    shader.write_text(shader.read_text() + "\n")
    assert not glsl.is_current(shader, library=False)


@needs_glslc
def test_build_names_file_and_line_and_keeps_the_last_good_code(cli, shader):
    source, code = shader.read_text(), shader.with_suffix(".spv").read_bytes()
    line = 1 + next(number for number, text in enumerate(source.splitlines()) if "abs(value)" in text)
    shader.write_text(source.replace("abs(value)", "abs(typo)"))
    result = cli("build-shaders")
    assert result.status == 1 and f"{shader}:{line}: error: 'typo'" in result.err
    assert shader.with_suffix(".spv").read_bytes() == code

    shader.write_bytes(b"\xef\xbb\xbf" + source.replace("1.0 +", "2.0 +").replace("\n", "\r\n").encode())
    assert "Built" in cli("build-shaders", shader).out
    assert glsl.is_current(shader) and shader.with_suffix(".spv").read_bytes() != code
