import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from vk_linear4bit import dequantized

from vkcore.plugin import Expr, OpImpl, OpSchema, Refusal, ResizeFn, Trait, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry

PLUGINS = ["vk-aten", "vk-linear4bit", "vk-squeeze"]


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(64, 64), nn.Linear(64, 64, bias=False), function

    def forward(self, x):
        return self.function(self.a, self.b, x)


def check(function, shape, plugins=PLUGINS, **options):
    model = Layers(function)
    reference = copy.deepcopy(model)
    for layer in (reference.a, reference.b):
        layer.weight.data = dequantized(layer.weight)
    args = (torch.randn(shape),)
    return assert_matches_eager(model, args, reference=reference, plugins=plugins, quantize="int4", **options)


def views(program):
    return tuple(program.report.ops.get(op, 0) for op in ("aten.squeeze.dims", "aten.unsqueeze.default"))


def linear_ranks(program):
    return [node["input"].rank for node in program.graph.find("vk.linear4bit", "vk.linear4bit/general")]


def chain(a, b, x):
    return nn.functional.gelu(b(nn.functional.gelu(a(x).relu())), approximate="tanh")


def test_one_pair_encloses_a_chain():
    program = check(chain, (3, 1, 64))
    assert (views(program), linear_ranks(program)) == ((1, 1), [2, 2])
    assert program.report.rewrites["vk-squeeze"] == 5


@pytest.mark.parametrize("shape", [(1, 5, 64), (1, 1, 64), (3, 2, 64), (3, 64), (3, 1, 1, 64)])
def test_other_shapes_are_left_alone(shape):
    program = check(chain, shape)
    assert views(program) == (0, 0) and "vk-squeeze" not in program.report.rewrites


def test_dynamic_batch_down_to_one():
    batch = torch.export.Dim("batch", min=1, max=9)
    more = [(torch.randn(size, 1, 64),) for size in (1, 9)]
    assert linear_ranks(check(chain, (3, 1, 64), dynamic_shapes=({0: batch},), more_args=more)) == [2, 2]


def test_other_readers_get_the_full_shape():
    def branches(a, b, x):
        hidden = a(x)
        return hidden, b(hidden.relu()) + hidden, b(x).sigmoid(), x.relu()

    program = check(branches, (4, 1, 64))
    assert (views(program), linear_ranks(program)) == ((1, 3), [2, 2, 2])


def test_the_models_own_views_cancel():
    program = check(lambda a, b, x: b(a(x.unsqueeze(1)).relu()).squeeze(1), (4, 64))
    assert program.report.ops == {"vk.linear4bit": 2, "aten.relu.default": 1}


def test_nothing_is_added_where_the_views_would_run_on_the_cpu():
    refusal = Refusal("aten.squeeze.dims", lambda node: "refused")
    hooks = SimpleNamespace(vk_partition_support=hookimpl(lambda: [refusal]))
    with isolated_registry(*PLUGINS, extra={"refuser": hooks}):
        assert linear_ranks(check(chain, (3, 1, 64), plugins=None)) == [3, 3]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_fusion_loses_nothing(precision):
    def block(a, b, x):
        hidden = a(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * a.bias) * x[0]
        return x + b(hidden) * x[:, :, :1]

    def kernels(plugins):
        program = check(block, (3, 1, 64), plugins=[*plugins, "vk-fusion"], precision=precision)
        is_view = ("squeeze", "slice", "select")
        return linear_ranks(program), {op: n for op, n in program.report.ops.items() if not any(map(op.count, is_view))}

    assert kernels(PLUGINS) == ([2, 2], {"vk.linear4bit": 2})
    assert kernels(PLUGINS[:2]) == ([3, 3], {"vk.linear4bit": 2})


@torch.library.custom_op("squeezed::scale", mutates_args=())
def scale(rows: torch.Tensor, factor: float) -> torch.Tensor:
    return rows * factor


@torch.library.custom_op("squeezed::reshape", mutates_args=())
def reshape(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x.reshape(shape).clone()


scale.register_fake(lambda rows, factor: torch.empty_like(rows))
reshape.register_fake(lambda x, shape: x.new_empty(shape))
SCALE, RESHAPE = "squeezed.scale.default", "squeezed.reshape.default"


@pytest.mark.parametrize(("traits", "rank", "reshapes"), [([Trait.PREFERS_MATRIX], 2, 0), ([], 3, 2)])
def test_a_third_partys_ops_take_part_by_their_traits(traits, rank, reshapes):
    records = [
        OpSchema(SCALE, ["rows", "factor"], traits=traits),
        OpImpl(SCALE, lambda call, rows, factor: call.elementwise((Expr.input(0) * factor).steps(), [rows])),
        OpSchema(RESHAPE, ["x", "shape"], traits=[Trait.RESHAPE]),
        OpImpl(RESHAPE, lambda call, x, shape: call.reshape(x, shape), is_view=True),
    ]
    resizers = [ResizeFn(SCALE, lambda rows, factor: rows.shape), ResizeFn(RESHAPE, lambda x, shape: shape)]
    hooks = SimpleNamespace(vk_op_impl=hookimpl(lambda: records), vk_resize_fn=hookimpl(lambda: resizers))
    with isolated_registry("vk-aten", "vk-squeeze", extra={"third": hooks}):
        program = assert_matches_eager(
            lambda x: reshape(scale(reshape(x, [3, 1, 8]), 2.0), [3, 8]), [torch.randn(3, 8)]
        )
    assert [node["rows"].rank for node in program.graph.find(SCALE)] == [rank]
    assert views(program) == (0, 0) and program.report.ops.get(RESHAPE, 0) == reshapes
