"""The cases that the plugins ship reach every shader. They are only planned here, for several kinds of device."""

import dataclasses
import runpy
from pathlib import Path

import pytest

import vkcore
from vkcore.kernel.tuning import Tuning
from vkcore.runtime import loader
from vkcore.runtime.vulkan.physical import choose_device
from vkcore.selfcheck import case as cases
from vkcore.selfcheck.running import planned_steps
from vkcore.selfcheck.suite import case_files
from vkcore.testing import write_check

ROOT = Path(__file__).resolve().parents[2]
UNREACHED = {"probe_layout": "no program dispatches it; the command runs it to report known_layout"}
_GPU = {"subgroup_size": 32, "shared_bytes": 49152, "max_workgroup": 1024, "compute_units": 132, "tuning": Tuning()}
DEVICES = {
    "known layout": _GPU | {"matrix_size": 16, "integer_dot": True, "known_layout": True},
    "unknown layout": _GPU | {"matrix_size": 16, "integer_dot": True, "compute_units": 32, "shared_bytes": 65536},
    "plain": _GPU | {"matrix_size": 0, "integer_dot": False, "compute_units": 8, "subgroup_size": 64},
}


def label(path):
    """As "vk_aten/matmul", or a bare name for a shader of the core."""
    package = path.parent.parent.name
    return f"{package}/{path.stem}" if package.startswith("vk_") else path.stem


@pytest.fixture(scope="module")
def dispatches():
    """By device. The timed cases do not count, since a slow device leaves some out."""
    found = {name: [] for name in DEVICES}
    untimed = [cases.read(path) for _, path in case_files() if not cases.read_header(path).measures]
    with pytest.MonkeyPatch.context() as patch:
        for name, fields in DEVICES.items():
            features = dataclasses.replace(choose_device(None).features, **fields)
            patch.setattr(loader, "features_of", lambda device, features=features: features)
            for case in untimed:
                with vkcore.load(case.program) as model:
                    found[name] += [step.dispatch for step in planned_steps(model, case.inputs)]
    return found


def test_every_shader_has_a_case(dispatches):
    shaders = {label(path) for path in [*ROOT.glob("shaders/*.spv"), *ROOT.glob("plugins/*/vk_*/shaders/*.spv")]}
    reached = {label(dispatch.shader.path) for planned in dispatches.values() for dispatch in planned}
    assert shaders - reached == set(UNREACHED), "add a case to the plugin's tests/write_checks.py, and run that"


@pytest.mark.parametrize(
    ("device", "shader", "constant"),
    [
        ("plain", "vk_aten/matmul", "TILE_SPLITS"),
        ("unknown layout", "vk_aten/matmul_matrix", "TILE_SPLITS"),
        ("unknown layout", "vk_linear4bit/matmul_matrix", "TILE_SPLITS"),
        ("known layout", "vk_linear4bit/matmul_direct", "TILE_SPLITS"),
        ("known layout", "vk_linear4bit/few_rows", "SPLITS"),
        ("known layout", "vk_linear4bit/few_rows", "TEAMS"),
        ("known layout", "vk_aten/matmul_vector", "NARROW"),
        ("known layout", "vk_attention/attend_one", "SPLITS"),
        ("known layout", "vk_attention/attend_one", "PAGE"),
        ("known layout", "vk_attention/attend_matrix", "PAGE"),
        ("plain", "vk_attention/attend", "PAGE"),
        ("plain", "vk_linear4bit/matvec", "TAKES_TURNS"),
    ],
)
def test_both_sides_of_a_choice_by_size_have_a_case(dispatches, device, shader, constant):
    own = [dispatch for dispatch in dispatches[device] if label(dispatch.shader.path) == shader]
    number, kind = own[0].shader.interface.constants[constant]
    values = {kind.unpack(dict(dispatch.constants)[number])[0] for dispatch in own}
    assert len(values) > 1 and min(values) <= 1


def test_the_cases_stay_small():
    assert sum(path.stat().st_size for _, path in case_files()) < 1_500_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin", sorted({plugin for plugin, _ in case_files() if (ROOT / "plugins" / plugin).is_dir()})
)
def test_a_plugins_script_still_writes_the_cases_that_it_ships(plugin, tmp_path, monkeypatch):
    def write_elsewhere(path, *args, **options):
        write_check(tmp_path / path.name, *args, **options)

    monkeypatch.setattr("vkcore.testing.write_check", write_elsewhere)
    runpy.run_path(str(ROOT / "plugins" / plugin / "tests/write_checks.py"))
    shipped = {path.name: cases.read_header(path) for name, path in case_files() if name == plugin}
    assert {path.name: cases.read_header(path) for path in tmp_path.iterdir()} == shipped
