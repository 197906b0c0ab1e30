import types

import numpy as np
import torch
from torch import nn

import vkcore
from vkcore.plugin import Expr, OpImpl, Pass, ResizeFn, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry


def _binary(combine):
    return lambda call, x, y, *_: call.elementwise(combine(Expr.input(0), Expr.input(1)).steps(), [x, y])


@hookimpl
def vk_op_impl():
    yield OpImpl("aten.add.Tensor", _binary(lambda x, y: x + y))
    # It stores its second argument negated, so the result is wrong if that arrives packed in any other way.
    yield OpImpl("aten.mul.Tensor", _binary(lambda x, y: x * -y), packs={1: np.negative})


@hookimpl
def vk_resize_fn():
    for op in ("aten.add.Tensor", "aten.mul.Tensor"):
        yield ResizeFn(op, lambda x, y, *_: np.broadcast_shapes(x.shape, y.shape))


KERNELS = {"kernels": types.SimpleNamespace(vk_op_impl=vk_op_impl, vk_resize_fn=vk_resize_fn)}


class Weighted(nn.Module):
    def __init__(self, function, size=5):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(size))

    def forward(self, x):
        return self.function(x, self.weight)


def check(function, **options):
    with isolated_registry("vk-prepack", extra=KERNELS):
        return assert_matches_eager(Weighted(function), [torch.randn(5)], more_args=[[torch.randn(5)]], **options)


def test_readers_share_one_prepack():
    assert check(lambda x, w: x + w + w).report.ops == {"vk.prepack": 1, "aten.add.Tensor": 2}


def test_an_argument_that_the_op_packs_gets_none():
    assert check(lambda x, w: x * w).report.ops == {"aten.mul.Tensor": 1}


def test_one_constant_feeds_kernels_packers_pytorch_and_the_caller():
    report = check(lambda x, w: (torch.atan2(x * w + w, w), w), fallback=True).report
    assert (report.ops["vk.prepack"], report.cpu_ops) == (1, {"aten.atan2.default": 1})


def test_one_constant_as_two_arguments_of_one_node():
    def square_the_weight(graph, context):  # This is a pass because the compiler would fold w * w.
        (node,) = graph.find("aten.mul.Tensor")
        graph.edit(node, args={"self": node["other"]})

    hooks = types.SimpleNamespace(vk_pass=hookimpl(lambda: [Pass("square", square_the_weight)]))
    model = Weighted(lambda x, w: x * w)
    with isolated_registry("vk-prepack", extra=KERNELS | {"square": hooks}):
        program = assert_matches_eager(model, [torch.randn(5)], reference=lambda x: model.weight**2)
    assert program.report.ops == {"vk.prepack": 1, "aten.mul.Tensor": 1}


def test_a_constant_read_in_two_partitions_is_stored_once():
    size = 1 << 18
    with isolated_registry("vk-prepack", extra=KERNELS):
        model = Weighted(lambda x, w: (x + w).sin() + w, size)
        program = assert_matches_eager(model, [torch.randn(size)], fallback=True)
        with vkcore.load(program) as loaded:
            assert program.report.partitions == 2
            assert 4 * size <= loaded.stats["device_bytes"] < 6 * size


def test_without_the_pass_the_answer_is_the_same():
    assert check(lambda x, w: x * w + w, disable=["vk-prepack:prepack"]).report.rewrites == {}
