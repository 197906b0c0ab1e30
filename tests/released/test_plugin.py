"""A plugin that was built against a release still runs, both with its old SPIR-V and when it is built again."""

import os
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import vkcore
from vkcore.kernel import glsl
from vkcore.plugin import GPU_DTYPES
from vkcore.testing import assert_fires, assert_matches_eager, isolated_registry, module_of

PACKAGE = Path(__file__).parent / "vk_released"
# Between them these use every instruction of a formula, so each opcode is checked against the old SPIR-V.
FORMULAS = [
    lambda y: (-y).abs().floor() + y.ceil() * y.trunc() - y.round() / 3.0,
    lambda y: (y.abs() + 1).sqrt().rsqrt().exp().expm1().log().log1p(),
    lambda y: functional.gelu(y.sin().cos().tanh().sigmoid().erf()),
    lambda y: y.clamp(-1.5, 2.5).abs().pow(1.7) + y.fmod(0.375),
    lambda y: torch.where(y == 1, 5.0, y) + torch.where(y != 2, y, 7.0) + torch.where(y < 0, 3.0, y) * (y <= 1),
]


@pytest.fixture(params=["as released", "built again"])
def released(request, tmp_path):
    package = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name)
    # The sources end in .txt here, so that `vkcore build-shaders` in the checkout never replaces the old SPIR-V.
    for source in package.glob("shaders/*.comp.txt"):
        source.rename(source.with_suffix(""))
    if request.param == "built again":
        if not (os.environ.get("GLSLC") or shutil.which("glslc")):
            pytest.skip("building shaders needs glslc")
        for source in glsl.find_sources(package):
            glsl.build(source)
    hooks = SimpleNamespace(**runpy.run_path(str(package / "__init__.py")))
    with isolated_registry("vk-asserts", "vk-aten", "vk-fusion", extra={"vk-released": hooks}):
        yield


def owners(program):
    return {node.plugin for node in program.graph.nodes}


def test_its_pattern_pass_and_strided_kernel(released):
    def snake(x, alpha):
        return (x.T + (alpha * x.T).sin() ** 2 / alpha).relu().relu()

    assert_fires("vk-released", snake, (torch.randn(7, 3), torch.rand(7) + 0.5), times=2, fallback=False)


def test_its_epilogue_knows_every_opcode(released):
    def project(xs, weight):
        return [formula(functional.linear(x, weight)) for formula, x in zip(FORMULAS, xs, strict=True)]

    # Multiples of a quarter, so that the products are exact and roundings and comparisons cannot go either way.
    xs, weight = [torch.randint(-2, 3, (9, 8)) / 2 for _ in FORMULAS], torch.randint(-2, 3, (7, 8)) / 2
    program = assert_matches_eager(project, (xs, weight), disable=["vk-fusion:merge-projections"])
    assert owners(program) == {"vk-released"}


def test_it_knows_every_type_code(released):
    dtypes = [getattr(torch, name) for name in sorted(GPU_DTYPES - {"float32"})]
    x = torch.arange(7.0)
    program = assert_matches_eager(
        lambda x, others: ([x.to(dtype) for dtype in dtypes], [other.float() for other in others]),
        (x, [x.to(dtype) for dtype in dtypes]),
    )
    assert owners(program) == {"vk-released"}


def test_its_fault_is_reported(released):
    program = vkcore.compile(module_of(lambda x: (x + 1).half()), (torch.zeros(5),), disable=["vk-fusion"])
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="element 3 is above 100"):
        model(torch.tensor([0.0, 0, 0, 200, 0]))
