"""Ops refuse the arguments that their shaders cannot take, and run the others within their tensors."""

import ast
import importlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from vkcore import VkcoreError
from vkcore.plugin import Epilogue
from vkcore.program import container, op_names
from vkcore.registry import selection

HERE = Path(__file__).parent
with mock.patch.object(sys, "path", [str(HERE), *sys.path]):
    fuzzer, seeds = importlib.import_module("fuzz_ops"), importlib.import_module("op_seeds")
Case, Given, real, whole, X = seeds.Case, seeds.Given, seeds.real, seeds.whole, seeds.X


def run(case, shapes=None):
    registry = selection.for_compile(None, ())
    shapes = shapes or fuzzer.result_shapes(case, registry)
    program, inputs, arrays = fuzzer.build(case, shapes, registry, np.random.default_rng(0))
    return arrays, fuzzer.call(container.to_bytes(program), inputs, 0xFFFFFFFF)


def seed_of(op):
    return next(case for family in seeds.SEEDS for case in family if case.op == op)


def test_every_op_has_a_name_for_each_argument():
    selection.for_compile(None, ())
    for case in (case for family in seeds.SEEDS for case in family):
        assert len(op_names.argument_names(case.op)) == len(case.args), case.op


def test_a_seeded_slice_of_the_fuzzer():
    command = [sys.executable, HERE / "fuzz_ops.py", "--runs", "200", "--seed", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    outcomes = ast.literal_eval(done.stdout.splitlines()[-1])
    assert min(outcomes["refused"], outcomes["ran"]) > 50


def test_the_fuzzer_sees_a_read_just_past_a_tensor(monkeypatch):
    from vk_rope import kernel

    case, registry, walk = seed_of("vk.rope"), selection.for_compile(None, ()), kernel.walk
    assert fuzzer.exercise(case, registry, 0, eager=False) == "ran"
    monkeypatch.setattr(kernel, "walk", lambda xs: walk([replace(xs[0], strides=(61, 12, 1)), *xs[1:]]))
    with pytest.raises(AssertionError, match="stray read"):
        fuzzer.exercise(case, registry, 0, eager=False)


@pytest.mark.parametrize(
    ("op", "dtypes"),
    [
        ("aten.max_pool2d_with_indices.default", ("float32", "bool")),
        ("aten.adaptive_max_pool3d.default", ("float32", "int32")),
        ("aten.any.dim", ("float32",)),
        ("aten.argmax.default", ("float16",)),
        ("aten.gcd.default", ("float32",)),
        ("aten.topk.default", ("float32", "float32")),
        ("aten.searchsorted.Tensor", ("float32",)),
    ],
)
def test_a_result_of_a_type_that_the_shader_does_not_write_is_refused(op, dtypes):
    with pytest.raises(VkcoreError, match=r"must be int64|not floats"):
        run(replace(seed_of(op), dtypes=dtypes))


@pytest.mark.parametrize(
    ("op", "args", "dtype", "message"),
    [
        ("vk.rope", (X, real(8), real(8), False, 8.0), "float32", "does not fit shader rope"),
        ("aten.grid_sampler_2d.default", (real(1, 1, 3, 3), real(1, 2, 2, 2), 0, 1.0, False), "float32", "not fit"),
        ("aten.addmm.default", (whole(1), whole(2, 2), whole(2, 2), 1e30, 1), "int64", "does not fit shader"),
        ("aten.constant_pad_nd.default", (X, (1.5, 0.5), 0), "float32", "does not fit shader remap"),
        ("aten.select.int", (X, 0, 0.5), "float32", "integer"),
        ("aten.as_strided.default", (X, (2,), (1.5,), 0), "float32", "integer"),
        ("aten.full.default", ((0, 2**62, 2**62), 1, None), "float32", "elements"),
    ],
)
def test_a_number_that_a_shader_cannot_hold_is_refused(op, args, dtype, message):
    with pytest.raises(VkcoreError, match=message):
        run(Case(op, args, (dtype,)))


def test_pairing_cannot_be_left_to_the_call():
    epilogue = Epilogue((("add", "", -1, -2),), (), Given(False))
    with pytest.raises(VkcoreError, match="paired"):
        run(Case("aten.linear.default", (X, real(12, 8), None), ("float32",), epilogue=epilogue), [(3, 5, 6)])


def test_a_weight_is_not_packed_for_a_layout_that_is_left_to_the_call():
    args = real(1, 1, 9), real(64, 1, 3, source="constant"), None, (1,), (0,), (1,), Given(False), (0,), 1
    case = Case("aten.convolution.default", args, ("float32",))
    assert fuzzer.matches_eager(case, *run(case))
