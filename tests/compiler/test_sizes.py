"""A program with a dynamic size gives eager's result at every size, or refuses the call."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore import VkcoreError
from vkcore.testing import assert_same, module_of

pytestmark = pytest.mark.usefixtures("basic_plugins")
ANY_ROWS = ({0: Dim.AUTO},)


def rows(count):
    return torch.arange(count * 4.0).view(count, 4) + 1


def served_sizes(function, shapes=ANY_ROWS, example=6, exported=False):
    """The sizes up to 9 that the program takes. At each of them it must agree with eager."""
    module, args = module_of(function), (rows(example),)
    if exported:
        program = vkcore.compile(torch.export.export(module, args, dynamic_shapes=shapes))
    else:
        program = vkcore.compile(module, args, dynamic_shapes=shapes)
    served = set()
    with vkcore.load(program) as model:
        for count in range(10):
            try:
                result = model(rows(count))
            except VkcoreError:
                continue
            assert_same(result, function(rows(count)))
            served.add(count)
    return served


ALL, FROM_1, FROM_2 = (set(range(low, 10)) for low in range(3))
SMALL_SIZES = {
    "length of a head": (lambda x: x.sum(0) / len(x[:2]), FROM_2),
    "length of a tail": (lambda x: x.sum(0) + x[-2:].shape[0], FROM_2),
    "length of a first row": (lambda x: x.sum(0) + x[:1].shape[0], FROM_1),
    "length of the rest": (lambda x: x.sum(0) + x[1:].shape[0], FROM_1),
    "sum of the rest": (lambda x: x[1:].sum(0), ALL),
    "at least one": (lambda x: x.sum(0) + max(x.shape[0], 1), FROM_1),
    "at most one": (lambda x: x.sum(0) + min(x.shape[0], 1), FROM_1),
    "at most one row": (lambda x: x.sum(0) + min(8 * x.shape[0], 8), FROM_1),
    "repeated and regrouped": (lambda x: x.repeat(4, 1).view(4, -1, x.shape[1]).sum(0), FROM_1),
    "at most two": (lambda x: x.sum(0) + min(x.shape[0], 2), ALL),
    "loop over two": (lambda x: x.sum(0) + len(range(min(x.shape[0], 2))), FROM_2),
    "test for none": (lambda x: x.sum(0) + (7 if x.shape[0] == 0 else 0), FROM_1),
    "truth of the count": (lambda x: x.sum(0) + (0 if x.numel() else 7), FROM_1),
    "comparison as a number": (lambda x: x.sum(0) + (x.shape[0] > 1) * 3, FROM_2),
    "distance": (lambda x: x.sum(0) + abs(x.shape[0] - 1), FROM_1),
    "count of chunks": (lambda x: x.sum(0) * len(x.chunk(2)), FROM_2),
    "count of three chunks": (lambda x: x.sum(0) * len(x.chunk(3)), FROM_2 - {2, 4}),
    "count of pieces": (lambda x: x.sum(0) * len(x.split(4)), {5, 6, 7, 8}),
    "count of windows": (lambda x: x.sum(0) + x.unfold(0, 2, 1).shape[0], FROM_2),
    "narrowed": (lambda x: x.sum(0) + x.narrow(0, 0, 2).shape[0], FROM_2),
    "diagonal": (lambda x: x.sum(0) + x[:, :2].diagonal().shape[0], FROM_2),
    "rank after a squeeze": (lambda x: x.sum(0) + x.squeeze().dim(), ALL - {1}),
}


@pytest.mark.parametrize("name", SMALL_SIZES)
def test_what_tracing_assumes_of_small_sizes(name):
    function, expected = SMALL_SIZES[name]
    assert served_sizes(function) >= expected


@pytest.mark.parametrize("options", [{"exported": True}, {"shapes": ({0: Dim("rows", max=9)},)}], ids=["file", "dim"])
def test_an_assumed_length_is_refused_however_the_size_was_declared(options):
    assert served_sizes(SMALL_SIZES["length of a head"][0], **options) == FROM_2


def test_sizes_keep_the_names_of_their_dims_and_never_share_one():
    half, inputs = Dim("half", max=40), (torch.ones(4, 3), torch.ones(5, 3), torch.ones(6, 7))
    shapes = ({0: 2 * half, 1: Dim("s2")}, {0: 2 * half + 1, 1: Dim("s2")}, {0: Dim.AUTO, 1: Dim("größe")})
    module = module_of(lambda x, y, z: (torch.cat([x, y]), z.flatten()))
    graph = vkcore.compile(module, inputs, dynamic_shapes=shapes).graph
    assert [str(list(value.shape)) for value in graph.outputs] == ["[4*half + 1, s2]", "[größe*s2_]"]


def test_two_sizes_that_are_small_together():
    def function(x):
        return x.sum() + (5 if x.numel() > 1 else 0)

    shapes = ({0: Dim("rows", min=1), 1: Dim("columns", min=1)},)
    with vkcore.load(vkcore.compile(module_of(function), (rows(3),), dynamic_shapes=shapes)) as model:
        for x in (rows(1), rows(3)[:, :1]):
            assert_same(model(x), function(x))
        with pytest.raises(VkcoreError, match="rows != 1 or columns != 1"):
            model(torch.ones(1, 1))


def test_a_loop_over_a_quotient_of_sizes():
    def function(x):
        return x.sum() + len(range(x.shape[0] // x.shape[1]))

    with vkcore.load(vkcore.compile(module_of(function), (rows(9),), dynamic_shapes=([Dim.AUTO] * 2,))) as model:
        assert_same(model(rows(11)), function(rows(11)))
        with pytest.raises(VkcoreError, match="traced for sizes where"):
            model(rows(13))


ARITHMETIC = {
    "round": lambda n: round(n * 0.5),
    "round to digits": lambda n: round(n / 7, 2),
    "ceil and floor": lambda n: math.ceil(n / 4) * 10 + math.floor(n * 0.7) + math.trunc(n / -2),
    "root": lambda n: torch.sym_sqrt(n) + n**0.5,
    "powers": lambda n: n**2 + 2**n,
    "true division": lambda n: n / 4 + 3 / (n + 1),
    "float": lambda n: torch.sym_float(n) // 2 + torch.sym_int(n * 1.5),
    "extremes": lambda n: min(n, 5) * 10 + max(n, 7) + torch.sym_max(n * 0.5, 2.25),
    "bits": lambda n: (n & 3) + (n | 4) * 10 + (n << 2) * 100 + (n >> 1) * 1000,
    "negative operands": lambda n: (n - 20) // 3 + (n - 20) % 3 + abs(n - 5),
    "sum": lambda n: torch.sym_sum([n, round(n / 3), 2]),
    "choice": lambda n: torch.sym_ite(n > 4, n, n * 2),
}
# Python's own functions need a plain number, which ties the program to some sizes.
FIXING = {
    "math": lambda n: math.log(n) + math.sqrt(n) + math.sin(n),
    "float": lambda n: float(n * 0.5),
    "is_integer": lambda n: 3 if (n / 2).is_integer() else 4,
    "round to tens": lambda n: round(n, -1),
    "bit_length": lambda n: n.bit_length(),
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_a_size(name):
    assert served_sizes(lambda x: x.sum(0) + ARITHMETIC[name](x.shape[0])) >= FROM_2


@pytest.mark.parametrize("name", FIXING)
def test_arithmetic_that_needs_a_plain_number(name):
    assert 6 in served_sizes(lambda x: x.sum(0) + FIXING[name](x.shape[0]))


@pytest.mark.parametrize("function", [torch._sym_sin, torch._sym_log2, lambda n: n ^ 5], ids=["sin", "log2", "xor"])
def test_arithmetic_that_export_may_lack_is_right_or_refused_while_compiling(function):
    try:
        assert served_sizes(lambda x: x.sum(0) + function(x.shape[0])) >= FROM_2
    except VkcoreError as error:
        assert "could not trace the model" in str(error)


def test_a_shape_that_comes_from_rounding():
    assert served_sizes(lambda x: x.new_ones(round(x.shape[0] * 1.5)).cumsum(0)) >= FROM_2


class Decoderlike(nn.Module):
    """Tests for a single row, and records each run on real data."""

    def __init__(self, mask):
        super().__init__()
        self.project, self.mask = nn.Linear(4, 4), mask

    def forward(self, x):
        REAL_RUNS.append(type(x) is torch.Tensor)
        is_causal = x.shape[0] > 1 and self.mask is None
        x = self.project(x)[None]
        return nn.functional.scaled_dot_product_attention(x, x, x, self.mask, is_causal=is_causal)


REAL_RUNS = []


@pytest.mark.parametrize(("mask", "is_run"), [(torch.zeros(1, 1), False), (None, True)], ids=["same calls", "others"])
def test_a_test_that_changes_no_call_costs_no_pass_over_the_weights(mask, is_run):
    module = Decoderlike(mask)
    REAL_RUNS.clear()
    program = vkcore.compile(module, (rows(3),), dynamic_shapes=({0: Dim("rows", min=1)},))
    assert any(REAL_RUNS) == is_run
    with vkcore.load(program) as model, torch.no_grad():
        assert_same(model(rows(1)), module(rows(1)))


def assign_another(self, x):
    first, second = x.sum(0), x.sum(0) * 2
    self.total = first if x.shape[0] > 1 else second
    return x


def return_another(self, x):
    first, second = x + 1, x + 2
    self.total += 1
    return first if x.shape[0] > 1 else second


@pytest.mark.parametrize("forward", [assign_another, return_another])
@pytest.mark.parametrize("package", [__name__, "transformers.models.new"])
def test_the_same_calls_with_another_outcome_are_refused_in_any_library(forward, package):
    forward = type(forward)(forward.__code__, {"__name__": package})
    module = type("Holder", (nn.Module,), {"forward": forward})()
    module.register_buffer("total", torch.zeros(4))
    program = vkcore.compile(module, (rows(3),), dynamic_shapes=({0: Dim("rows", min=1)},))
    with vkcore.load(program) as model:
        with pytest.raises(VkcoreError, match="rows != 1"):
            model(rows(1))
        assert_same((model(rows(2)), torch.as_tensor(model.read_buffer("total"))), (module(rows(2)), module.total))
