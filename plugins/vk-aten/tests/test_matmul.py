import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from vk_aten import matmul

from vkcore.plugin import Epilogue, Expr, Norm, Pass, Tensor, Value, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

PLUGINS = ["vk-aten"]
# Rows, columns and depth: the mat-vec, ragged and whole tiles, and a depth that is split among workgroups.
SIZES = [(1, 7, 5), (3, 130, 136), (5, 1, 1), (67, 66, 37), (130, 72, 128), (6, 9, 8200)]


def operands(dtype, sizes=SIZES):
    return [[torch.randn(shape).to(dtype) for shape in ((m, k), (n, k), (n,))] for m, n, k in sizes]


def linears(cases):
    return [F.linear(*case) for case in cases]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_linear(dtype):
    program = assert_matches_elementwise(linears, [operands(dtype)], plugins=PLUGINS)
    assert program.report.ops == {"aten.linear.default": len(SIZES)}


@pytest.mark.parametrize("hidden", ["", "matrix"])
def test_half_precision(hidden, monkeypatch):
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", hidden)
    model = torch.nn.Sequential(torch.nn.Linear(40, 72), torch.nn.Linear(72, 13))
    assert_matches_elementwise(model, [torch.randn(2, 35, 40)], plugins=PLUGINS, precision="fp16")


def test_a_weight_that_halves_cannot_hold_stays_whole():
    layer = torch.nn.Linear(8, 8)
    layer.weight.data[3, 3] = 1e6
    assert_matches_elementwise(layer, [torch.randn(9, 8)], plugins=PLUGINS, precision="fp16")


def test_linear_of_other_ranks():
    def function(x, weight, vector, one):
        return F.linear(x, weight), F.linear(vector, weight), F.linear(x, vector), F.linear(x, weight, one)

    args = torch.randn(2, 3, 5, 12), torch.randn(7, 12), torch.randn(12), torch.randn(1)
    assert_matches_elementwise(function, args, plugins=PLUGINS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_strided_operands(dtype):
    def function(a, b):
        turned = b.transpose(1, 2)
        return a @ turned, a.transpose(1, 2) @ a, a[:, 1:3, 4:20] @ turned[:, 1:17], a[:, :, ::2] @ turned[:, :12]

    assert_matches_elementwise(
        function, [torch.randn(3, 70, 24).to(dtype), torch.randn(3, 9, 24).to(dtype)], plugins=PLUGINS
    )


def test_addmm():
    def function(a, b, full, column, nans):
        return (
            torch.addmm(full, a, b, beta=0.5, alpha=-2),
            torch.addmm(column, a, b),
            torch.addmm(nans, a, b, beta=0),
            torch.addmm(full, nans, nans.new_ones(8, 8), alpha=0),
        )

    args = torch.randn(6, 5), torch.randn(5, 8), torch.randn(6, 8), torch.randn(6, 1), torch.full((6, 8), torch.nan)
    assert_matches_elementwise(function, args, plugins=PLUGINS)


def test_empty_and_very_deep():
    cases = operands(torch.float32, [(3, 4, 0), (0, 4, 3), (7, 0, 3), (1, 1, 300_001), (2, 3, 32_767)])
    cases = [[tensor.abs() for tensor in case] for case in cases]  # so that no sum cancels
    assert_matches_elementwise(linears, [cases], plugins=PLUGINS)


def test_infinities_stay_in_their_rows_and_columns():
    cases = operands(torch.float32, [(2, 5, 7), (9, 5, 7)])
    for x, weight, _ in cases:
        x[1, -1], weight[-1, -1] = torch.inf, torch.nan
    assert_matches_elementwise(linears, [cases], plugins=PLUGINS)


def test_integers_are_exact():
    def function(a, b, small, deep):
        return a @ b, torch.addmm(b[0], a, b, beta=3, alpha=-5), torch.bmm(small, small), deep @ deep.T

    big = [torch.randint(-(2**40), 2**40, shape) for shape in ((5, 7), (7, 3))]
    small, deep = torch.randint(-128, 128, (2, 4, 4), dtype=torch.int8), torch.randint(99, (2, 70_000)).int()
    assert_matches_elementwise(function, [*big, small, deep], plugins=PLUGINS)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("paired", "depth"), [(False, 40), (True, 40), (True, 2052)])
def test_norm_and_epilogue_at_any_row_count(precision, paired, depth):
    """With few and long rows in the weight, a whole workgroup shares each pair."""
    layer, scale, shift = torch.nn.Linear(depth, 22), torch.randn(depth), torch.randn(11 if paired else 22)

    def fuse(graph, context):
        (node,) = graph.find("aten.linear.default")
        formula = Expr.of("tanh", Expr.input(0)) * (Expr.input(1) if paired else 2) + Expr.input(2)
        node.output.shape = (node.output.shape[0], len(shift))
        epilogue = Epilogue(formula.steps(), (Value.constant(shift.numpy()),), paired)
        graph.edit(node, norm=Norm(Value.constant(scale.numpy()), 1e-5), epilogue=epilogue)
        return 1

    def reference(x):
        y = layer(F.rms_norm(x, [depth], scale, 1e-5))
        return (y[:, ::2].tanh() * y[:, 1::2] if paired else y.tanh() * 2) + shift

    hooks = SimpleNamespace(vk_pass=hookimpl(lambda: [Pass("fuse", fuse, phase="fuse")]))
    with isolated_registry("vk-aten", extra={"fuser": hooks}):
        assert_matches_elementwise(
            layer,
            [torch.randn(70, depth)],
            more_args=[[torch.randn(rows, depth)] for rows in (1, 4)],
            dynamic_shapes=[{0: Dim("rows", max=70)}],
            reference=reference,
            precision=precision,
        )


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("linear", [(2, 3), (4, 5), None]),
        ("linear", [(2, 3), (4, 3), (5,)]),
        ("linear", [(), (4, 1), None]),
        ("mm", [(2, 3), (4, 5)]),
        ("bmm", [(2, 3, 4), (1, 4, 5)]),
        ("addmm", [(2, 2, 5), (2, 3), (3, 5), 1, 1]),
    ],
)
def test_shapes_that_do_not_fit_are_refused(op, args):
    (resizer,) = (item for item in matmul.resizers() if item.op == f"aten.{op}.default")
    with pytest.raises(ValueError):
        resizer.function(*(Tensor.allocate(arg, "float32") if isinstance(arg, tuple) else arg for arg in args))


def test_a_vector_for_a_weight_with_results_in_whole_quads():
    def function(x, vector):
        return F.linear(x, vector), F.linear(x[0], vector), F.linear(x[0, :4], vector)

    assert_matches_elementwise(function, [torch.randn(3, 8, 5), torch.randn(5)], plugins=PLUGINS)


def test_a_step_that_is_never_taken_may_be_huge():
    def function(x, weight):
        return x.unfold(0, 3, 2**40) @ weight

    assert_matches_elementwise(function, [torch.randn(5), torch.randn(3, 2)], plugins=PLUGINS)
