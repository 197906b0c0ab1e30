"""A program with custom ops loads in a new process, or says which module that process must import."""

import importlib
import os
import sys

import pytest
import torch

import vkcore
from vkcore.testing import assert_matches_eager, module_of

SOURCE = """
import torch

@torch.library.custom_op("NAME::plain", mutates_args=())
def plain(x: torch.Tensor) -> torch.Tensor:
    return x.sin() * 2

@torch.library.custom_op("NAME::reading", mutates_args=())
def reading(x: torch.Tensor) -> torch.Tensor:
    return x * x.max().item()

@torch.library.custom_op("NAME::counting", mutates_args=())
def counting(x: torch.Tensor) -> torch.Tensor:
    return x * (2 if x.shape[0] > 1 else 3)

for op in (plain, reading, counting):
    op.register_fake(torch.empty_like)

library = torch.library.Library("NAME", "FRAGMENT")
library.define("composite(Tensor x) -> Tensor")
library.impl("composite", lambda x: x.cos() + 1, "CompositeImplicitAutograd")
"""
X = torch.arange(4.0)


def define(name, folder):
    folder.mkdir()
    (folder / f"{name}.py").write_text(SOURCE.replace("NAME", name))
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    vkcore.compile(torch.nn.ReLU(), (X,))  # ops that are defined after a first compile must be found too
    return define("an_installed_library", tmp_path_factory.mktemp("environment") / "site-packages")


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return define("the_users_ops", tmp_path_factory.mktemp("project") / "source")


@pytest.mark.parametrize("plain_tracing", ["0", "1"])
def test_a_librarys_plain_ops_are_traced_through(library, plain_tracing, monkeypatch):
    monkeypatch.setenv("VKCORE_PLAIN_TRACING", plain_tracing)
    program = assert_matches_eager(lambda x: torch.ops.an_installed_library.composite(library.plain(x)), (X,))
    assert not program.report.cpu_ops


def test_a_librarys_op_that_reads_data_or_tests_a_size_stays_whole(library):
    def function(x):
        return library.reading(x) + library.counting(x)

    shapes, more = ({0: torch.export.Dim.AUTO},), [(X[3:],)]
    program = assert_matches_eager(function, (X,), more_args=more, dynamic_shapes=shapes, fallback=True)
    assert str(program.report).count("import an_installed_library before loading") == 2


def test_a_new_process_is_told_what_to_import(own, python, tmp_path):
    program = vkcore.compile(module_of(own.plain), (X,))
    assert program.report.cpu_ops == {"the_users_ops.plain.default": 1}
    program.save(tmp_path / "model.vkp")
    script = """
        try:
            vkcore.load(sys.argv[1])
        except vkcore.VkcoreError as error:
            print(error)
        sys.path.append(sys.argv[2])
        import the_users_ops
        print(vkcore.load(sys.argv[1])(np.ones(4, np.float32))[0])
    """
    refusal, result = python(script, tmp_path / "model.vkp", os.path.dirname(own.__file__)).splitlines()
    assert "import the_users_ops." in refusal
    assert float(result) == pytest.approx(own.plain(torch.ones(1)).item())
