"""Writing a case, reading it, and comparing results."""

import numpy as np
import pytest
import torch

from vkcore import VkcoreError
from vkcore.runtime.vulkan.physical import choose_device
from vkcore.selfcheck import case as cases
from vkcore.selfcheck.running import errors_of, run_case
from vkcore.selfcheck.suite import Outcome, combined_switches
from vkcore.testing import periodic, write_check

pytestmark = pytest.mark.usefixtures("basic_plugins")


def run(path):
    return {name: item for fields in run_case(choose_device(None).index, path) for name, item in fields.items()}


def test_large_periodic_inputs_take_little_room_and_come_back_whole(tmp_path):
    args = periodic(1000, 1001), periodic(700, below=9), (periodic(3, 500) / 3).bfloat16(), torch.randn(900)
    write_check(path := tmp_path / "checks/a.npz", lambda *args: [x + x for x in args], args)
    assert path.stat().st_size < 25_000
    for stored, arg in zip(cases.read(path).inputs, args, strict=True):
        assert np.array_equal(stored.astype(np.float64), arg.double().numpy())
    assert run(path)["problem"] == ""


def test_only_the_wrong_result_and_its_shaders_are_blamed(tmp_path):
    def model(x):
        return x.sum(0), x.cumsum(1)

    def last_is_off(x):
        sums, running = model(x)
        running[-1, -1] += 1
        return sums, running

    write_check(path := tmp_path / "a.npz", model, (periodic(70, 90),), reference=last_is_off)
    outcome = run(path)
    assert outcome["problem"] == "Result 1, from scan, is wrong in 1 of 1024 places."
    assert outcome["error"] > 1e-2 and "reduce_rows" in outcome["shaders"]


def test_what_counts_as_an_error():
    inf, nan = np.inf, np.nan
    expected = np.array([1, 1, 1, 1, inf, inf, nan, nan, 0], np.float32)
    actual = np.array([1, 1.5, nan, inf, inf, -inf, nan, 1, 0.25], np.float32)
    assert errors_of(actual, expected).tolist() == [0, 0.25, inf, inf, 0, inf, 0, inf, 0.25]
    assert errors_of(np.array([2**60, 2**60 + 1]), np.array([2**60, 2**60])).tolist() == [0, inf]
    assert errors_of(np.array([0, 1e-9]), np.zeros(2)).tolist() == [0, inf]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.linalg.det, {}, "cannot run on the GPU"),
        (lambda x: {"y": x + 1}, {}, "results must all be tensors"),
        (torch.sin, {"measures": "speed"}, "measures= takes"),
        (torch.sin, {"tolerance": float("nan")}, "tolerance= takes"),
        (torch.sin, {"feature": "outer-products"}, "that changes this program's ops"),
    ],
)
def test_a_bad_case_is_refused(tmp_path, model, options, message):
    with pytest.raises(VkcoreError, match=message):
        write_check(tmp_path / "a.npz", model, (periodic(3, 3),), **options)
    assert not list(tmp_path.iterdir())


def test_switches_add_to_those_that_are_set(monkeypatch):
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", "layout")
    monkeypatch.setenv("VKCORE_DISABLE", "vk_old")
    switches = ["VKCORE_HIDE_FEATURES=dot", "VKCORE_DISABLE=a:x", "VKCORE_DISABLE=a", "VKCORE_DISABLE=b:y", ""]
    outcomes = [Outcome("", "", switch=switch) for switch in switches]
    assert combined_switches(outcomes) == ["VKCORE_HIDE_FEATURES=dot,layout", "VKCORE_DISABLE=a,b:y,vk-old"]
    assert combined_switches(outcomes[-1:]) == []
