"""A seeded slice of PyTorch's operator database. op_db.py runs the whole of it."""

import random
import runpy
from pathlib import Path
from unittest import mock

import pytest

import vkcore


@pytest.fixture(scope="module")
def runner():
    return runpy.run_path(str(Path(__file__).with_name("op_db.py")))


@pytest.mark.parametrize(("dtype", "count"), [("fp32", 24), ("fp16", 8), ("int64", 10), ("bool", 10)])
def test_a_slice_is_right(runner, dtype, count):
    names = random.Random(dtype).sample(sorted(runner["OPERATORS"]), count)
    verdicts = [verdict for name in names if (verdict := runner["judge"](name, dtype, 3)).samples]
    assert not [verdict for verdict in verdicts if verdict.wrong or verdict.crashed]
    assert any(not verdict.cpu_ops for verdict in verdicts)


def test_the_judge_notices_a_wrong_answer_and_a_crash(runner):
    with mock.patch("vkcore.runtime.model.Model.__call__", lambda self, groups: groups):
        assert runner["judge"]("neg", "fp32").wrong
    with mock.patch.object(vkcore, "load", side_effect=RuntimeError("lost")):
        assert runner["judge"]("neg", "fp32").crashed
