import functools
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from vk_conv import convolution

from vkcore.plugin import Epilogue, Expr, Pass, Tensor, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

# Each is a layer and the shape of its input.
COMMON = [
    (lambda: nn.Conv2d(3, 10, 7, 2, 3), (2, 3, 13, 10)),
    (lambda: nn.Conv2d(16, 72, 1, bias=False), (1, 16, 9, 9)),
    (lambda: nn.Conv1d(24, 34, 3, padding=4, dilation=2, groups=2), (3, 24, 11)),
    (lambda: nn.ConvTranspose2d(8, 5, (4, 3), (2, 3), 1, output_padding=(1, 2)), (2, 8, 4, 5)),
    (lambda: nn.Conv2d(12, 12, 3, 2, 1, groups=12), (2, 12, 7, 8)),
]
RARE = [
    (lambda: nn.Conv3d(5, 6, (2, 3, 1), (2, 1, 2), (0, 1, 2), (2, 1, 1)), (2, 5, 6, 4, 5)),
    (lambda: nn.Conv2d(6, 9, (1, 3), groups=3), (1, 6, 2, 5)),
    (lambda: nn.ConvTranspose1d(4, 32, 3, 2, 1, 1, groups=2, dilation=3), (2, 4, 6)),
    (lambda: nn.ConvTranspose3d(4, 8, 2, (1, 3, 2), groups=2), (1, 4, 2, 3, 2)),
    (lambda: nn.Conv1d(2, 2, 70_000, groups=2), (1, 2, 70_004)),
]


class Each(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self.layers, inputs, strict=False)]


def check(cases, dtype=torch.float32, **options):
    model = Each(make() for make, _ in cases).to(dtype)
    inputs = [torch.randn(shape).to(dtype) for _, shape in cases]
    program = assert_matches_elementwise(model, [inputs], plugins=["vk-conv"], **options)
    assert program.report.ops["aten.convolution.default"] == len(cases)


def test_float32():
    check(COMMON + RARE)


def test_weights_packed_on_the_gpu():
    check(COMMON, disable=["vk-conv:packed-weights"])


def test_half_precision():
    check(COMMON, precision="fp16")


@pytest.mark.slow
@pytest.mark.parametrize("hidden", ["", "matrix"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_dtypes(dtype, hidden, monkeypatch):
    monkeypatch.setenv("VKCORE_HIDE_FEATURES", hidden)
    check(COMMON + RARE[:-1], dtype)


def test_sizes_below_the_bounds():
    model = nn.Sequential(COMMON[0][0](), nn.Conv2d(10, 8, 1), COMMON[3][0]())
    assert_matches_elementwise(
        model,
        [torch.randn(2, 3, 20, 17)],
        more_args=[[torch.randn(shape)] for shape in ((1, 3, 5, 6), (3, 3, 8, 31), (0, 3, 8, 8))],
        dynamic_shapes=[{0: Dim("batch", min=0, max=3), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}],
        plugins=["vk-conv"],
    )


def test_weight_and_bias_as_inputs():
    def function(x, weight, bias):
        return F.conv2d(x, weight, bias, 2, 3), F.conv_transpose2d(x, weight, None, (2, 5), 3)

    args = torch.randn(1, 3, 4, 4), torch.randn(3, 3, 7, 7), torch.randn(3)
    assert_matches_elementwise(function, args, plugins=["vk-conv"])


def test_epilogue_with_a_residual_and_a_broadcast_operand():
    def fuse(graph, context):
        formula = Expr.of("max", Expr.input(0) + Expr.input(2), 0) * Expr.input(3)
        for node in graph.find("aten.convolution.default"):
            x = node.source
            graph.edit(node, epilogue=Epilogue(formula.steps(), (x, graph.inputs[-1])))
        return 1

    layers = [nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(34, 34, 1, groups=2), nn.Conv2d(6, 6, 3, padding=1, groups=6)]
    model = Each(layers)
    inputs = [*(torch.randn(2, layer.in_channels, 5, 7) for layer in layers), torch.randn(5, 1)]

    def reference(inputs):
        return [(y + x).relu() * inputs[-1] for x, y in zip(inputs, model(inputs), strict=False)]

    hooks = SimpleNamespace(vk_pass=hookimpl(lambda: [Pass("fuse", fuse, phase="fuse")]))
    with isolated_registry("vk-conv", extra={"fuser": hooks}):
        assert_matches_elementwise(model, [inputs], reference=reference)


def random_case(rng):
    axes, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.random() < 0.5
    inputs, outputs = groups * rng.choice([1, 3, 8]), groups * rng.choice([1, 4, 17])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    options = {"stride": stride, "padding": [rng.randint(0, 2) for _ in kernel], "dilation": dilation, "groups": groups}
    if transposed:
        options["output_padding"] = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    return lambda: kind(inputs, outputs, kernel, **options), (2, inputs, *(rng.randint(7, 9) for _ in kernel))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_random_layers(precision):
    rng = random.Random(precision)
    check([random_case(rng) for _ in range(16)], precision=precision)


@pytest.mark.parametrize(
    "change",
    [
        {"x": (1, 5, 8, 8)},
        {"x": (1, 4, 2, 8)},
        {"x": (4, 8, 8)},
        {"bias": (5,)},
        {"stride": [0]},
        {"padding": [-1]},
        {"padding": [2**31 - 1]},
        {"dilation": [1, 1, 1]},
        {"groups": 0},
        {"groups": 4},
        {"transposed": True},
        {"transposed": True, "weight": (4, 6, 3, 3), "output_padding": [1]},
    ],
    ids=str,
)
def test_arguments_that_do_not_fit_are_refused(change):
    def resize(args):
        (resizer,) = convolution.resizers()
        return resizer.function(*(Tensor.allocate(a, "float32") if isinstance(a, tuple) else a for a in args.values()))

    good = {"x": (1, 4, 8, 8), "weight": (6, 4, 3, 3), "bias": (6,), "stride": [1], "padding": [0], "dilation": [1]}
    good |= {"transposed": False, "output_padding": [0], "groups": 1}
    assert resize(good) == (1, 6, 6, 6)
    with pytest.raises(ValueError):
        resize(good | change)
