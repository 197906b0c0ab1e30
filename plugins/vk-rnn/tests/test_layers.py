import copy

import pytest
import torch
from torch import nn
from torch.export import Dim
from vk_rnn.kernel import RECURRENCE

import vkcore
from vkcore.testing import assert_matches_eager, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "gru": lambda: nn.GRU(4, 6, batch_first=True),
    "gru, stacked both ways": lambda: nn.GRU(4, 7, 2, bias=False, bidirectional=True),
    "gru, the widest that loops": lambda: nn.GRU(4, 147),
    "gru, a dispatch a step": lambda: nn.GRU(4, 149, bidirectional=True),
    "lstm, one unit": lambda: nn.LSTM(4, 1),
    "lstm, stacked both ways": lambda: nn.LSTM(4, 37, 3, batch_first=True, bidirectional=True, dropout=0.5),
    "lstm, a dispatch a step": lambda: nn.LSTM(4, 131),
    "lstm, projected": lambda: nn.LSTM(4, 45, 2, bidirectional=True, proj_size=35),
    "lstm, projected with no bias": lambda: nn.LSTM(4, 5, bias=False, proj_size=3),
    "tanh": lambda: nn.RNN(4, 9, 2, bidirectional=True),
    "relu": lambda: nn.RNN(4, 259, nonlinearity="relu"),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(layer, steps, batch):
    count = layer.num_layers * (1 + layer.bidirectional)
    hidden, memory = (
        torch.randn(count, batch, size) for size in (layer.proj_size or layer.hidden_size, layer.hidden_size)
    )
    x = torch.randn((batch, steps, 4) if layer.batch_first else (steps, batch, 4))
    return x, (hidden, memory) if isinstance(layer, nn.LSTM) else hidden


@pytest.mark.parametrize("name", LAYERS)
def test_any_length_and_batch(name):
    layer, time, batch = LAYERS[name]().eval(), Dim("time"), Dim("batch")
    state = ({1: batch},) * 2 if isinstance(layer, nn.LSTM) else {1: batch}
    shapes = dict(enumerate((batch, time) if layer.batch_first else (time, batch))), state
    first, *more = (inputs(layer, *sizes) for sizes in ((5, 3), (1, 1), (23, 2)))
    report = assert_matches_eager(layer, first, more_args=more, dynamic_shapes=shapes, tolerance=1e-5).report
    assert (report.partitions, report.ops[RECURRENCE]) == (1, layer.num_layers)


@pytest.mark.parametrize("name", ["gru, stacked both ways", "lstm, projected", "tanh", "relu"])
def test_the_op_runs_in_pytorch_when_its_kernel_is_disabled(name):
    layer = LAYERS[name]().eval()
    report = assert_matches_eager(layer, inputs(layer, 4, 2), disable=["vk-rnn:recurrence"], fallback=True).report
    assert RECURRENCE in report.cpu_ops


@pytest.mark.parametrize(
    ("kind", "units", "steps"), [(nn.LSTM, 16, 4000), (nn.LSTM, 128, 400), (nn.GRU, 1, 9000), (nn.RNN, 256, 400)]
)
def test_a_sequence_too_long_for_one_dispatch_with_no_batch_and_no_state(kind, units, steps):
    layer, x = kind(4, units, bidirectional=True), torch.randn(steps, 4)
    program = assert_matches_eager(layer, (x[:5],), more_args=[(x,)], dynamic_shapes=({0: Dim("time")},))
    with vkcore.load(program) as model:
        assert_same(model(x[:50]), model(x[:50]), tolerance=0)
        with pytest.raises(vkcore.VkcoreError, match="0 steps"):
            model(x[:0])


def test_half_types():
    layer, x = nn.LSTM(4, 12, 2, proj_size=8).eval(), torch.randn(30, 2, 4)
    assert_matches_eager(layer, (x,), precision="fp16")
    assert_matches_eager(copy.deepcopy(layer).bfloat16(), (x.bfloat16(),))


def test_an_exported_program_is_not_unrolled():
    layer, x = nn.GRU(4, 6).eval(), torch.randn(5, 2, 4)
    program = vkcore.compile(torch.export.export(layer, (x,)), fallback=False)
    assert program.report.ops[RECURRENCE] == 1
    with vkcore.load(program) as model:
        assert_same(model(x), layer(x))


def test_float64_and_dropout_are_left_to_pytorch():
    x = torch.randn(3, 2, 4)
    for layer, example in ((nn.GRU(4, 3).double(), x.double()), (nn.LSTM(4, 3, 2, dropout=1.0), x)):
        assert RECURRENCE not in assert_matches_eager(layer, (example,), fallback=True).report.ops
