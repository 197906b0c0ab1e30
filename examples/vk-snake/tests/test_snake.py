import pytest
import torch
from vk_snake import distance, fused, ops

from vkcore import testing

SHAPES = [[(), ()], [(2, 5, 33), (5, 1)], [(257,), (257,)], [(3, 1), (4,)]]


@pytest.fixture(autouse=True)
def with_the_standard_ops():
    with testing.isolated_registry("vk-snake", "vk-aten"):
        yield


def plugins_of(program):
    return [node.plugin for node in program.graph.nodes]


def test_pattern_is_fused_at_every_shape_and_dtype():
    program = testing.assert_matches_over(fused.snake, SHAPES, ["float32", "float16", "bfloat16"], elementwise=True)
    assert program.report.ops == {fused.OP: 12}


def test_reads_a_transposed_input():
    testing.assert_fires("vk-snake", lambda x, a: fused.snake(x.T, a), (torch.randn(5, 7), torch.randn(5)), times=1)


def test_lookalike_is_left_alone_and_says_why():
    args = torch.randn(4, 8), torch.randn(8)
    program = testing.assert_does_not_fire("vk-snake", lambda x, a: x + (a * x).sin() ** 4 / a, args)
    assert "found 4" in program.report.near_misses["vk-snake:snake"]


@pytest.mark.parametrize("disable", [[], ["vk-snake"]])
def test_custom_op_runs_with_or_without_the_plugin(disable):
    args = torch.randn(4, 8), torch.randn(8)
    program = testing.assert_matches_eager(lambda x, a: ops.snake(x, a), args, disable=disable, fallback=True)
    assert (program.report.cpu_ops if disable else program.report.ops) == {fused.OP: 1}


@pytest.mark.parametrize(
    ("dtype", "disable", "plugin"),
    [(torch.float32, [], "vk-snake"), (torch.int32, [], "vk-aten"), (torch.float32, ["vk-snake:relu"], "vk-aten")],
)
def test_relu_replaces_the_built_in_kernel_where_it_can(dtype, disable, plugin):
    x = torch.arange(-150, 150).to(dtype)
    assert plugins_of(testing.assert_matches_eager(lambda x: x.relu(), (x,), disable=disable)) == [plugin]


def test_pass_drops_repeated_relus_unless_told_not_to():
    x = torch.tensor([-1.0, 2.0, torch.nan, torch.inf])
    program = testing.assert_fires("vk-snake", lambda x: x.relu().relu().relu(), (x,), times=2)
    assert program.report.ops == {"aten.relu.default": 1}
    testing.assert_does_not_fire("vk-snake", lambda x: x.relu().relu(), (x,), keep_repeated_relu=True)


def test_distance_is_fused_at_every_width_and_dtype():
    shapes = [[(3, 1, width), (2, width)] for width in (0, 1, 255, 257, 3000)] + [[(9,), ()], [(0, 4), (4,)]]
    program = testing.assert_matches_over(distance.distance, shapes, ["float32", "float16"], elementwise=True)
    assert program.report.ops == {distance.OP: 14}


def test_distance_follows_strides_keeps_nan_to_its_row_and_takes_only_the_last_axis():
    a, b = torch.randn(300, 3), torch.randn(300)
    a[299, 1] = torch.nan
    testing.assert_fires("vk-snake", lambda a, b: distance.distance(a.T, b), (a, b), elementwise=True)
    testing.assert_does_not_fire("vk-snake", lambda a, b: ((a.T - b) ** 2).sum(0), (a, b))
    testing.assert_does_not_fire("vk-snake", distance.distance, (b[0], b[1]))


def test_resize_function():
    cases = [[torch.ones(shape) for shape in case] for case in [*SHAPES, [(3,), (4,)]]]
    testing.assert_resizes(fused.OP, fused.snake, cases)
    testing.assert_resizes(distance.OP, distance.distance, cases[1:])
