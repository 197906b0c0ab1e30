import json

import pytest

GREET = '''
from typing import Annotated
import typer
import vkcore

def greet(name: str, fail: Annotated[bool, typer.Option()] = False):
    """Say hello."""
    if fail:
        raise vkcore.VkcoreError("Asked to fail.")
    print("hello", name)

def unreadable(what: "NotDefined"):
    pass
'''


@pytest.fixture
def vkcore(python):
    return lambda *args, **variables: python("-m", "vkcore.cli", *args, **variables)


def test_help_imports_nothing_slow(python):
    result = python("-X", "importtime", "-m", "vkcore.cli", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.err.splitlines()}
    assert result.status == 0 and "new-plugin" in result.out and "typer" in imported
    assert not imported & {"torch", "vulkan", "transformers", "huggingface_hub", "sympy"}


def test_version_and_mistakes_in_arguments(cli):
    assert cli("--version").out.startswith("vkcore 0.")
    for args in (["frobnicate"], ["run"], ["profile", "x.vkp", "--repeats", "0"]):
        result = cli(*args)
        assert result.status == 2 and "Usage:" in result.err


def test_broken_commands_stop_no_other(vkcore, install):
    commands = "greet = vk_good:greet\nodd = vk_good:unreadable\ntwice = vk_good:greet\nplugins = vk_good:greet"
    install("vk-good", GREET, f"[vkcore.commands]\n{commands}")
    install("vk-bad", "raise SystemExit('no luck')", "[vkcore.commands]\nbad = vk_bad:bad\ntwice = vk_good:greet")
    assert "Say hello." in vkcore("--help").out
    assert vkcore("greet", "you").out == "hello you\n"
    assert vkcore("greet", "you", "--fail").refusal() == "error: Asked to fail.\n"
    assert "no luck. Reinstall or uninstall vk-bad" in vkcore("bad", "x", "--y").refusal()
    assert "vk-good" in vkcore("odd").refusal()
    assert "more than one package" in vkcore("twice", "you").refusal()
    assert "vk-bad: its command" in vkcore("plugins").out


def test_a_plugin_can_add_a_group_of_commands(vkcore, install):
    source = GREET + "group = typer.Typer(help='Manners.')\ngroup.command()(greet)\n"
    install("vk-good", source, "[vkcore.commands]\nmanners = vk_good:group")
    assert "Manners." in vkcore("--help").out
    assert vkcore("manners", "greet", "you").out == "hello you\n"
    assert vkcore("manners", "greet", "you", "--fail").refusal() == "error: Asked to fail.\n"


def test_plugins_names_each_fault_and_the_way_to_disable_it(vkcore, install):
    install("vk-broken", "import not_there", "[vkcore]\nx = vk_broken")
    install("vk-future", "VKCORE_API = 99", "[vkcore]\nx = vk_future")
    install("vk-double", "", "[vkcore]\nx = vk_double\ny = vk_double")
    install("vk-off", "import not_there", "[vkcore]\nx = vk_off")
    entries = {entry["name"]: entry for entry in json.loads(vkcore("plugins", "--json", VKCORE_DISABLE="vk_off").out)}
    states = [entries[name]["state"] for name in ("vk-broken", "vk-future", "vk-double", "vk-off", "vk-prepack")]
    assert states == ["broken", "incompatible", "duplicate", "disabled", "ok"]
    assert entries["vk-prepack"]["adds"]["ops"] == ["vk.prepack"]
    assert entries["vk-prepack"]["features"] == ["vk-prepack:prepack"]
    text = vkcore("plugins").out
    assert "No module named 'not_there'. Uninstall it, or set VKCORE_DISABLE=vk-broken." in text


def test_devices(cli):
    (default,) = [device for device in json.loads(cli("devices", "--json").out) if device["default"]]
    assert default["memory_bytes"] > 0 and 4 <= default["features"]["subgroup_size"] <= 64
    assert f"{default['name']} (default)" in cli("devices").out


def test_devices_says_how_to_get_a_driver(vkcore, tmp_path):
    nothing = str(tmp_path / "none.json")
    result = vkcore("devices", VK_ICD_FILENAMES=nothing, VK_DRIVER_FILES=nothing)
    assert result.status == 1 and "mesa-vulkan-drivers" in result.err and "Traceback" not in result.err
