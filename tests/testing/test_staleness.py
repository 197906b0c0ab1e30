"""Old SPIR-V fails a plugin's tests, whichever of the kit's functions they call."""

import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vkcore import testing
from vkcore.kernel import glsl

ROOT = Path(__file__).parents[2]
X = torch.ones(2)


def enter_isolation():
    with testing.isolated_registry("vk-copy"):
        pass


CALLS = {
    "assert_same": lambda: testing.assert_same(X, X),
    "assert_matches_eager": lambda: testing.assert_matches_eager(torch.neg, (X,)),
    "assert_matches_over": lambda: testing.assert_matches_over(torch.neg, [[(2,)]]),
    "assert_fires": lambda: testing.assert_fires("vk-copy", torch.neg, (X,)),
    "assert_does_not_fire": lambda: testing.assert_does_not_fire("vk-copy", torch.neg, (X,)),
    "assert_resizes": lambda: testing.assert_resizes("aten.neg.default", torch.neg, [(X,)]),
    "assert_valid_plugin": lambda: testing.assert_valid_plugin("vk-copy"),
    "first_departure": lambda: testing.first_departure(torch.neg, (X,)),
    "isolated_registry": enter_isolation,
}


def edit(path):
    path.write_text(path.read_text("utf-8") + "\n// edited\n", "utf-8")


@pytest.fixture
def shaders(install, monkeypatch):
    """The shader folder of an installed plugin, in which matmul.comp includes matmul_params.glsl."""
    package = install("vk-copy", "VKCORE_API = 1\n", "[vkcore]\nvk-copy = vk_copy")
    (package / "py.typed").touch()
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=":")
    yield shutil.copytree(ROOT / "plugins/vk-linear4bit/vk_linear4bit/shaders", package / "shaders")
    sys.modules.pop("vk_copy", None)


@pytest.mark.parametrize("name", CALLS)
def test_an_edited_include_fails(shaders, name):
    edit(shaders / "matmul_params.glsl")
    with pytest.raises(AssertionError, match=r"(?s)matmul\.comp.*vkcore build-shaders"):
        CALLS[name]()


@pytest.mark.parametrize("change", [edit, lambda source: source.with_suffix(".spv").unlink()])
def test_a_change_after_a_passing_test_is_noticed(shaders, change):
    enter_isolation()
    change(shaders / "embedding.comp")
    with pytest.raises(AssertionError, match=r"embedding\.comp"):
        enter_isolation()


def test_a_plugin_that_is_not_installed_is_checked_and_a_newer_core_is_no_fault(tmp_path):
    package = shutil.copytree(ROOT / "tests/released/vk_released", tmp_path / "vk_released")
    for source in package.glob("shaders/*.comp.txt"):
        source.rename(source.with_suffix(""))
    plugins = {"vk-released": SimpleNamespace(**runpy.run_path(str(package / "__init__.py")))}
    library = shutil.copytree(glsl.LIBRARY, tmp_path / "library")
    edit(library / "vkcore.glsl")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(glsl, "LIBRARY", library)
        with testing.isolated_registry(extra=plugins):
            assert not glsl.is_current(package / "shaders/snake.comp")
    edit(package / "shaders/snake.comp")
    with pytest.raises(AssertionError, match=r"snake\.comp"), testing.isolated_registry(extra=plugins):
        pass
