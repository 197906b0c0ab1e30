import copy
import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from vk_linear4bit import dequantized

import vkcore
from vkcore.testing import assert_matches_eager, module_of

helpers = runpy.run_path(str(Path(__file__).parents[1] / "quantized_reference.py"))
as_quantized, check = helpers["as_quantized"], helpers["check"]
assert_matches_elementwise = helpers["assert_matches_elementwise"]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2001, 128), nn.Linear(128, 2001, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids))


def test_a_tied_weight_is_stored_once_in_under_five_bits(tmp_path):
    program = check(Tied(), (torch.tensor([[0, 2000, 7]]),))
    assert program.report.ops == {"vk.embedding4bit": 1, "vk.linear4bit": 1}
    program.save(tmp_path / "tied.vkp")
    packed_bytes = 2001 * 128 * 4.75 / 8
    assert (tmp_path / "tied.vkp").stat().st_size < packed_bytes + 4096
    with vkcore.load(program, check=False) as model:
        assert model.stats["device_bytes"] < packed_bytes + 100_000
        for index in (2001, -1):
            with pytest.raises(vkcore.VkcoreError, match=f"index {index} is out of range"):
                model(torch.tensor([[0, index, 7]]))


def test_layers_that_cannot_be_quantized_stay_float_and_say_so():
    program = check(nn.Sequential(nn.Linear(33, 64), nn.Linear(64, 3)), (torch.randn(2, 33),))
    assert program.report.ops["vk.linear4bit"] == program.report.ops["aten.linear.default"] == 1
    assert "0.weight stays float: its 33 columns" in str(program.report)
    huge = nn.Linear(32, 2)
    huge.weight.data[0, 0] = 1e9
    assert "stays float" in str(assert_matches_elementwise(huge, (torch.randn(1, 32),), quantize="int4").report)


@pytest.mark.parametrize("options", [{"quantize": "int3"}, {"quantize": "int4", "group_size": 48}])
def test_bad_options_are_refused(options):
    with pytest.raises(vkcore.VkcoreError, match="must be"):
        vkcore.compile(module_of(lambda x: x + 1), (torch.ones(1),), **options)


def test_it_needs_no_other_plugin():
    program = check(nn.Linear(64, 5), (torch.randn(2, 3, 64),), plugins=["vk-linear4bit"])
    assert program.report.ops == {"vk.linear4bit": 1}


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 5))

    def forward(self, x):
        return x @ self.weight


def test_a_weight_stored_the_other_way_round():
    model = Transposed()
    rounded = dequantized(model.weight.T).T
    program = assert_matches_elementwise(model, (torch.randn(2, 32),), reference=lambda x: x @ rounded, quantize="int4")
    assert program.report.ops["vk.linear4bit"] == 1


def test_int8(tmp_path):
    model = Tied()
    reference = copy.deepcopy(model)
    reference.head.weight.data = dequantized(model.head.weight, bits=8)
    program = assert_matches_elementwise(model, (torch.tensor([[0, 2000, 7]]),), reference=reference, quantize="int8")
    program.save(tmp_path / "tied.vkp")
    assert 8.5 < (tmp_path / "tied.vkp").stat().st_size * 8 / model.head.weight.numel() < 8.7


def language_model(width, hidden):
    layers = nn.Embedding(16384, width), nn.Linear(width, hidden, False), nn.Linear(hidden, width, False)
    model = nn.Sequential(*layers, nn.Linear(width, 16384, False))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize("hidden, bits", [(19456, 5), (512, 4)], ids=["30% of the weights", "nearly all of them"])
def test_the_head_of_a_large_vocabulary_gets_another_bit_if_the_budget_allows(hidden, bits, tmp_path):
    model = language_model(256, hidden)
    reference = as_quantized(model)
    reference[0].weight.data = dequantized(model[0].weight, bits=bits)
    program = assert_matches_eager(model, (torch.tensor([16383]),), reference=reference, quantize="int4")
    assert bool(re.search(r"[03].weight has 5 bits", str(program.report))) == (bits == 5)
    program.save(tmp_path / "model.vkp")
    assert (tmp_path / "model.vkp").stat().st_size * 8 < 5.1 * sum(weight.numel() for weight in model.parameters())


class Siblings(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 8, False) for _ in range(3))

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@pytest.mark.parametrize("scale", [0.25, 0.1], ids=["float16 scales", "float32 scales"])
def test_layers_of_one_input_share_a_format_so_that_they_can_be_merged(scale):
    model = Siblings()
    model.layers[1].weight.data[0, 0] = 100
    model.layers[2].weight.data = torch.randint(-8, 8, (8, 256)) * scale
    program = check(model, (torch.randn(2, 256),), plugins=["vk-linear4bit"])
    formats = [node["format"] for node in program.graph.find("vk.linear4bit/general")]
    assert len(formats) == 3 and len(set(formats)) == 1


def test_the_report_names_the_weights_of_other_layers():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Linear(32, 4))
    (note,) = vkcore.compile(model, (torch.randn(1, 2, 34),), quantize="int4").report.notes
    assert note.startswith("Not quantized") and note.endswith(": 0.weight.")


def test_the_number_of_threads_does_not_change_the_program(monkeypatch):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)), nn.Linear(64, 2048), nn.Linear(2048, 1000))
    monkeypatch.setattr("vk_linear4bit.quantizer.rewrite._LARGE", 1 << 20)

    def constants(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        graph = vkcore.compile(model, (torch.zeros(1, 64),), quantize="int4").graph
        return [value.data.tobytes() for value in graph.values() if value.is_constant]

    assert constants(1) == constants(3)
