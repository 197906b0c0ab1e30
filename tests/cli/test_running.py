"""compile, run and profile."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import vkcore
from vkcore.testing import module_of


def nested(x, batch, scale):
    return {"file": x * batch["y"] * scale, "parts": (x[batch["row"]], x.shape[0])}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "nested.vkp"
    example = torch.ones(3, 4), {"y": torch.ones(4), "row": torch.tensor([0])}, 2.0
    shapes = {0: torch.export.Dim("n", max=9)}, {"y": None, "row": None}, None
    vkcore.compile(module_of(nested), example, dynamic_shapes=shapes, fallback=False).save(path)
    return path


@pytest.fixture
def x():
    array = np.arange(20, dtype=np.float32).reshape(5, 4)
    np.save("x.npy", array)
    np.save("y.npy", array[1])
    return array


def export(module, *args):
    torch.export.save(torch.export.export(module, args), "model.pt2")


def test_compile_then_run_matches_eager(cli):
    module, x = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.GELU()), torch.randn(3, 64)
    export(module, x)
    np.save("x.npy", x.numpy())
    result = cli("compile", "model.pt2", "--no-fallback", "--compare")
    assert "GPU partitions: 1" in result.out and "matches eager" in result.out
    assert cli("run", "model.vkp", "x.npy", "-o", "y.npy").out == "output: float32[3, 8]\n"
    np.testing.assert_allclose(np.load("y.npy"), module(x).detach().numpy(), atol=1e-5)

    result = cli("compile", "model.pt2", "--option", "quantize=int4", "--option", "group_size=64", "--compare")
    assert "vk.linear4bit" in result.out and "first op to depart from eager is vk.linear4bit" in result.refusal()
    assert "0 on the GPU" in cli("compile", "model.pt2", "--plugin", "vk-prepack").out


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float16", "bool"])
def test_safetensors_of_any_dtype_are_read_and_the_output_can_be_fed_back(cli, name):
    def double(x):
        return {"x": (x.float() * 2).to(x.dtype)}

    x = torch.tensor([[0.0, 1.5], [-3.0, 0.25]]).to(getattr(torch, name))
    vkcore.compile(module_of(double), (x,)).save("m.vkp")
    safetensors.torch.save_file({"x": x}, "0.safetensors")
    assert cli("run", "m.vkp", "0.safetensors", "-o", "1.safetensors").status == 0
    assert cli("run", "m.vkp", "x=1.safetensors", "-o", "2.safetensors").status == 0
    result, expected = safetensors.torch.load_file("2.safetensors")["x"], double(double(x)["x"])["x"]
    assert result.dtype == x.dtype and torch.equal(result.float(), expected.float())
    assert f"x: {name}[2, 2]" in cli("run", "m.vkp", "2.safetensors").out
    assert cli("profile", "m.vkp", "2.safetensors", "--repeats", "1").status == 0


def test_compile_refuses_mistakes_and_loses_nothing(cli):
    export(torch.nn.ReLU(), torch.ones(2))
    torch.save({}, "state.pt")
    Path("text.pt2").write_text("hello")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for args, cause in [
        ("absent.pt2", "no file"),
        ("text.pt2", "not a .pt2"),
        ("state.pt", "torch.export.save"),
        ("model.pt2 -o model.pt2", "replace an input"),
        ("model.pt2 -o no/where.vkp", "no folder"),
        ("model.pt2 --option quantize", "NAME=VALUE"),
        ("model.pt2 --option args=1", "NAME=VALUE"),
        ("model.pt2 --option colour=red", "Unknown option: colour"),
        ("model.pt2 --precision fp8", "precision"),
        ("model.pt2 --disable vk-absent", "No such plugin"),
        ("model.pt2 --import not_there", "Cannot import"),
    ]:
        assert cause in cli("compile", *args.split()).refusal()
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "inputs",
    ["x.npy y.npy batch.row=2", "batch.row=[2] batch.y=y.npy x.npy", "named.npz", "ordered.npz", "named.safetensors"],
)
def test_run_takes_inputs_in_every_form(cli, program, x, inputs):
    named = {"batch.y": x[1], "x": x, "batch.row": np.array([2])}
    np.savez("named.npz", **named)
    np.savez("ordered.npz", np.asfortranarray(x).astype(">f4"), x[1], np.array([2]))
    safetensors.torch.save_file({name: torch.tensor(array) for name, array in named.items()}, "named.safetensors")
    assert cli("run", program, *inputs.split(), "-o", "out.npz").status == 0
    with np.load("out.npz") as out:
        assert out.files == ["file", "parts.0", "parts.1"] and out["parts.1"] == 5
        np.testing.assert_array_equal(out["file"], x * x[1] * 2)
        np.testing.assert_array_equal(out["parts.0"], x[[2]])


def test_run_imports_no_torch(python, program, x):
    result = python("-X", "importtime", "-m", "vkcore.cli", "run", program, "x.npy", "y.npy", "batch.row=4")
    assert "[[16. 17. 18. 19.]]" in result.out
    assert "torch" not in {line.rpartition("|")[2].strip() for line in result.err.splitlines()}


def test_bfloat16_travels_in_safetensors(cli):
    x = torch.randn(7).bfloat16()
    vkcore.compile(module_of(lambda x: -x), (x,), fallback=False).save("model.vkp")
    safetensors.torch.save_file({"x": x}, "in.safetensors")
    assert ".safetensors" in cli("run", "model.vkp", "in.safetensors", "-o", "out.npy").refusal()
    assert cli("run", "model.vkp", "in.safetensors", "-o", "out.safetensors").status == 0
    assert torch.equal(safetensors.torch.load_file("out.safetensors")["output"], -x)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("x.npy", "No input was given for batch.y, batch.row"),
        ("x.npy y.npy batch.row=1 y.npy", "Too many"),
        ("x=x.npy x=x.npy", "given twice"),
        ("z=x.npy", "The inputs are: x, batch.y, batch.row"),
        ("y.npy y.npy batch.row=1", "rank"),
        ("x.npy y.npy batch.row=1.5", "int64 numbers"),
        ("x.npy y.npy batch.row=one", "int64 numbers"),
        ("x.npy y.npy batch.row=7", "7"),
        ("absent.npy", "no file"),
        ("x.csv", ".npy, .npz, .safetensors"),
        ("pickled.npy", "Cannot read"),
        ("cut.npz", "Cannot read"),
        ("cut.safetensors", "Cannot read"),
        ("x.npy y.npy batch.row=1 -o out.npy", "3 outputs"),
        ("x.npy y.npy batch.row=1 -o out.txt", "outputs are"),
        ("x=x.npy y.npy batch.row=1 -o x.npy", "replace an input"),
        ("x.npy y.npy batch.row=1 --device no-such-gpu", "No device matches"),
    ],
)
def test_run_refuses_mistakes(cli, program, x, args, cause):
    np.save("pickled.npy", np.array([{}], object))
    for name in ("cut.npz", "cut.safetensors"):
        Path(name).write_bytes(b"PK\x03\x04")
    assert cause in cli("run", program, *args.split()).refusal()


def test_profile_sums_by_op_and_writes_a_trace(cli):
    layers = [torch.nn.Linear(64, 64), torch.nn.Softmax(-1), torch.nn.Linear(64, 64)]
    vkcore.compile(torch.nn.Sequential(*layers), (torch.ones(1, 64),), fallback=False).save("model.vkp")
    timings = json.loads(cli("profile", "model.vkp", "--json").out)
    linears = [timing for timing in timings if timing["op"] == "aten.linear.default"]
    assert [(one["scope"], one["bytes"]) for one in linears] == [("0", 4 * 67 * 64), ("2", 4 * 67 * 64)]
    assert all(one["gb_per_s"] == pytest.approx(one["bytes"] / one["microseconds"] / 1000) for one in linears)

    text = cli("profile", "model.vkp", "--trace", "trace.json", "--dispatches").out
    slices = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [event["name"] for event in slices] == [timing["op"] for timing in timings]
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in pairwise(slices))
    rows = {line.split()[0]: line.split() for line in text.partition("GPU time by op")[2].splitlines() if line}
    spent = sum(event["dur"] for event in slices if event["name"] == "aten.linear.default")
    assert rows["aten.linear.default"][1] == "2" and rows["total"][1] == str(len(slices))
    assert float(rows["aten.linear.default"][2].replace(",", "")) == pytest.approx(spent, abs=0.06)


def test_profile_makes_up_only_the_inputs_left_out(cli, program, x):
    def moved(*inputs):
        return sum(timing["bytes"] for timing in json.loads(cli("profile", program, *inputs, "--json").out))

    assert moved("x.npy") > moved() > 0


def test_a_name_in_a_file_cannot_steer_the_terminal_through_an_error(cli):
    program = vkcore.compile(module_of(torch.sin), (torch.ones(1),), plugins=[])
    program.graph.nodes[0].op = "aten.\x1b[2J"
    program.save("odd.vkp")
    assert "no op aten.\ufffd[2J" in cli("profile", "odd.vkp").refusal()


class TwoWays(torch.nn.Module):
    def double(self, x):
        return x * 2

    def shift(self, y, by):
        return y + by


def test_commands_take_a_methods_name(cli, x):
    methods = {"double": dict(args=(torch.ones(5, 4),)), "shift": dict(args=(torch.ones(4), torch.ones(1)))}
    vkcore.compile(TwoWays(), methods=methods, fallback=False, metadata={"made by": "a test " * 99}).save("two.vkp")
    assert cli("run", "two.vkp", "x.npy", "--method", "double", "-o", "a.npy").status == 0
    assert cli("run", "two.vkp", "y.npy", "by=3", "--method", "shift", "-o", "b.npy").status == 0
    np.testing.assert_array_equal(np.load("a.npy"), x * 2)
    np.testing.assert_array_equal(np.load("b.npy"), x[1] + 3)
    assert "several methods and no forward. Give --method one of: double, shift" in cli("run", "two.vkp").refusal()
    for command in ("run", "profile", "inspect"):
        assert "no method 'triple'" in cli(command, "two.vkp", "--method", "triple").refusal()

    assert len(json.loads(cli("profile", "two.vkp", "--method", "shift", "--json").out)) >= 1
    first, second = cli("inspect", "two.vkp").out, cli("inspect", "two.vkp", "--method", "shift", "--measure").out
    assert "y, by" in first and "made by" in first and "[...]" in first
    assert "float32[5, 4]" in first and "float32[5, 4]" not in second
