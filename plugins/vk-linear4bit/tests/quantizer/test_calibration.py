import copy

import pytest
import torch
from torch import nn
from vk_linear4bit import dequantized

import vkcore
from vkcore.testing import assert_matches_eager, module_of

WIDTH = 128


def correlated(rows):
    """Inputs that vary mostly along a few directions, as real activations do."""
    directions = torch.randn(12, WIDTH, generator=torch.Generator().manual_seed(1))
    return torch.randn(rows, 12) @ directions + 0.3 * torch.randn(rows, WIDTH)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 640), nn.Linear(WIDTH, 640)
        self.down = nn.Parameter(torch.randn(640, 16) / 25)

    def forward(self, x):
        x = self.norm(x)
        return (self.gate(x).relu() * self.up(x)) @ self.down


def compiled(model, x, **options):
    return vkcore.compile(model, (x,), **{"quantize": "int4", "fallback": False} | options)


@torch.no_grad()
def error(model, x, **options):
    with vkcore.load(compiled(model, x, **options)) as loaded:
        return float((loaded(x).float() - model(x).float()).square().mean())


@pytest.mark.parametrize("options", [{}, {"group_size": 128}, {"quantize": "int8"}], ids=str)
def test_it_lowers_the_error_on_other_inputs(options):
    model, x, samples = Block(), correlated(32), [(correlated(32),) for _ in range(50)]
    assert error(model, x, calibration=samples, **options) < 0.25 * error(model, x, **options)


def test_a_model_in_half_precision():
    model, x = nn.Linear(WIDTH, 64).bfloat16(), correlated(32).bfloat16()
    assert error(model, x, calibration=[(correlated(512).bfloat16(),)]) < 0.25 * error(model, x)


def test_too_few_samples_do_little_harm():
    model, x = nn.Linear(WIDTH, 256), torch.randn(8, WIDTH)
    few = torch.randn(8, WIDTH) * (torch.arange(WIDTH) % 7 > 0)  # some columns stay silent
    assert error(model, x, calibration=[(few,)]) < 1.5 * error(model, x)


def test_a_layer_that_sees_only_zeros_is_rounded_as_without_data():
    model, x = nn.Linear(WIDTH, 8, False), correlated(2)
    reference = module_of(lambda x: x @ dequantized(model.weight).T)
    assert_matches_eager(model, (x,), reference=reference, quantize="int4", calibration=[(x * 0,)])


def test_weights_on_a_grid_stay_exact():
    model, x = nn.Linear(WIDTH, 64), correlated(4)
    model.weight.data = dequantized(model.weight)
    program = assert_matches_eager(model, (x,), tolerance=1e-5, quantize="int4", calibration=[(correlated(256),)])
    assert program.report.ops["vk.linear4bit"] == 1


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 64)

    def forward(self, x):
        return torch.cat([self.layer(x), self.layer(x.flip(1))])


def test_a_layer_that_is_used_twice_learns_from_both_inputs():
    model, x = Twice(), correlated(32)
    assert error(model, x, calibration=[(correlated(512),)]) < 0.25 * error(model, x)


class Last(Twice):
    def forward(self, x):
        return self.layer(x[:, -1:])


def test_a_layer_that_reads_the_last_position_learns_from_all():
    model, x = Last(), correlated(1024).view(2, 512, WIDTH)
    assert error(model, x, calibration=[(correlated(1024).view_as(x),)]) < 0.25 * error(model, x)


class Remembering(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(WIDTH))

    def forward(self, x):
        self.total += x.mean(0)
        x *= 2
        return super().forward(x + self.total)


def test_it_changes_nothing_but_the_weights_in_the_program_and_is_repeatable(tmp_path):
    model, x, samples = Remembering(), correlated(8), [(correlated(64),)]
    before, stages = copy.deepcopy((model.state_dict(), samples)), []
    for name in "ab":
        compiled(model, x.clone(), calibration=samples, progress=stages.append).save(tmp_path / name)
    torch.testing.assert_close((model.state_dict(), samples), before, rtol=0, atol=0)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "calibrating, 50%" in stages
    plain = compiled(model, x.clone())
    with vkcore.load(tmp_path / "a") as loaded:
        assert (loaded.read_buffer("total") == 1).all()
    assert compiled(model, x.clone(), calibration=samples).report.ops == plain.report.ops


class TwoWays(Twice):
    def first(self, x):
        return self.layer(x)


def test_methods_share_a_calibrated_weight():
    model, x = TwoWays(), correlated(32)
    methods = {"forward": {"args": (x,)}, "first": {"args": (x,)}}
    program = vkcore.compile(model, methods=methods, quantize="int4", calibration={"first": [(correlated(512),)]})
    with vkcore.load(program) as loaded:
        result = loaded.methods["first"](x)
        torch.testing.assert_close(loaded.methods["forward"](x)[:32], result)
    assert (result - model.first(x)).square().mean() < 0.25 * error(model.layer, x)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"calibration": [(torch.ones(2, WIDTH),)], "quantize": None}, "Pass quantize="),
        ({"calibration": [(torch.full((2, WIDTH), torch.nan),)]}, "weight inputs that are not finite"),
        ({"calibration": [(torch.ones(2, 5),)]}, r"calibration\[0\] does not fit"),
    ],
)
def test_bad_calibration_is_refused(options, message):
    with pytest.raises(vkcore.VkcoreError, match=message):
        compiled(nn.Linear(WIDTH, 8), torch.ones(2, WIDTH), **options)
