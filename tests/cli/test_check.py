"""`vkcore check`, on the plugins as they are and on a copy of one in which faults are planted."""

import json
import shutil
import time
from pathlib import Path

import pytest
import vk_linear4bit

from vkcore.registry import selection
from vkcore.runtime.vulkan.physical import choose_device
from vkcore.selfcheck import worker
from vkcore.selfcheck.suite import case_files
from vkcore.testing import isolated_registry


def test_every_case_passes_without_torch(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/torch.py").write_text("raise ImportError('there is no torch')")
    result = python("-m", "vkcore.cli", "check", "--json")
    report = json.loads(result.out[result.out.index("{") :])  # after the validation layer's banner, if it is on
    assert [case for case in report["cases"] if case["status"] != "pass" and "-large" not in case["case"]] == []
    assert (result.status, report["switches"], len(report["cases"])) == (0, [], len(list(case_files())))
    assert all(case["shaders"] for case in report["cases"] if case["status"] == "pass")
    assert report["device"]["driver"] == choose_device(None).driver
    speeds = {(case["plugin"], case["case"]): case for case in report["cases"]}
    bandwidth, flops = speeds["vk-aten", "bandwidth-small"], speeds["vk-aten", "flops-small"]
    assert bandwidth["gb_per_s"] * bandwidth["microseconds"] * 1e3 == pytest.approx(2048 * 4096 * 2, rel=0.01)
    assert flops["tflops"] * flops["microseconds"] * 1e6 == pytest.approx(2 * 512**3, rel=0.01)


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Makes a copy of vk-linear4bit with only the named cases. The workers import that, and it alone has cases."""

    def copy(*names):
        package = shutil.copytree(Path(vk_linear4bit.__file__).parent, tmp_path / "site/vk_linear4bit")
        monkeypatch.syspath_prepend(tmp_path / "site")
        files = [("vk-linear4bit", package / f"checks/{name}.npz") for name in names]
        monkeypatch.setattr("vkcore.selfcheck.suite.case_files", lambda: files)
        return package

    return copy


def edit(path, old, new):
    source = path.read_text("utf-8")
    assert source.count(old) == 1
    path.write_text(source.replace(old, new), "utf-8")


def test_a_wrong_shader_is_found_with_the_switch_that_avoids_it(cli, copied, monkeypatch):
    if not choose_device(None).visible_features().integer_dot:
        pytest.skip("this device never chooses the shader")
    package = copied("embedding", "gate")
    edit(package / "shaders/matvec_dot.comp", "#version 460\n", "#version 460\n#define dotPacked4x8EXT(a, b) 1\n")
    assert cli("build-shaders", package).status == 0
    result = cli("check")
    assert result.status == 1 and "1 passed, 1 failed" in result.out
    assert "FAIL  vk-linear4bit/gate" in result.out and "Result 0, from matvec_dot, is wrong" in result.out
    assert result.out.endswith("To avoid the failures, set: VKCORE_HIDE_FEATURES=dot\n")
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", "dot")
    result = cli("check")
    assert result.status == 0 and "2 passed, 0 failed" in result.out and "VKCORE_HIDE_FEATURES=dot" in result.out


def outcomes(result):
    return {case["case"]: case for case in json.loads(result.out)["cases"]}


def test_a_crash_or_a_damaged_file_costs_only_its_case(cli, copied, monkeypatch):
    package = copied("branch-rows", "gate", "embedding")
    monkeypatch.setattr("vkcore.selfcheck.suite._MOST_WORKERS", 1)
    with open(package / "branches.py", "a", encoding="utf-8") as file:
        file.write(
            "\nimport os\ntype(_ADD_BRANCH := type('Crash', (), {})()).interface = property(lambda _: os._exit(9))\n"
        )
    (package / "checks/gate.npz").write_bytes((package / "checks/gate.npz").read_bytes()[:999])
    result = cli("check", "--json")
    crashed, damaged, other = outcomes(result).values()
    assert (result.status, crashed["status"], damaged["status"], other["status"]) == (1, "fail", "fail", "pass")
    assert "crashed, with exit code 9" in crashed["problem"] and "gate.npz is damaged" in damaged["problem"]
    assert json.loads(result.out)["switches"] == ["VKCORE_DISABLE=vk-linear4bit:add-branches"]
    monkeypatch.setenv("VKCORE_DISABLE", "vk-linear4bit:add-branches")
    assert outcomes(cli("check", "--json"))["branch-rows"]["status"] == "skip"


def test_a_fault_that_does_not_repeat_is_credited_to_no_switch(cli, copied, tmp_path):
    with open(copied("embedding") / "kernels.py", "a", encoding="utf-8") as file:
        file.write("\nimport os\nif not os.path.exists('seen'):\n    os.mkdir('seen')\n    os._exit(9)\n")
    result = cli("check")
    assert result.status == 1 and "comes and goes" in result.out and "To avoid" not in result.out


def test_a_task_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(worker, "TASK_SECONDS", 0.1)
    monkeypatch.setattr(worker, "_EXIT_SECONDS", 0.5)
    assert "did not finish" in worker.Worker().run(time.sleep, 600)["problem"]


def test_a_case_is_skipped_without_its_other_plugins(cli):
    with isolated_registry("vk-rope"):
        result = cli("check")
    assert result.status == 0 and "It needs vk-aten: not installed." in result.out and "1 skipped" in result.out


def test_refusals(cli):
    assert "No device matches" in cli("check", "--device", "no such card").refusal()
    with selection.only([]):
        assert "nothing to check" in cli("check").refusal()
