"""`PassContext.evaluate`, seen through a pass that watches the results of some ops."""

import types
import weakref

import pytest
import torch
from torch import nn
from torch.export import Dim

import vkcore
from vkcore.plugin import Pass, hookimpl
from vkcore.program.arrays import to_torch
from vkcore.testing import isolated_registry, module_of

SIN = "aten.sin.default"


def watch(model, args, samples, see=None, **options):
    """For each sine in the graph, its result in each sample."""
    seen = []

    def run(graph, context):
        for _, arrays in context.evaluate(graph, [node.output for node in graph.find(SIN)], samples):
            seen.append(see(arrays) if see else list(map(to_torch, arrays)))
        return 0

    plugin = types.SimpleNamespace(vk_pass=hookimpl(lambda: [Pass("watch", run, phase="simplify")]))
    with isolated_registry(extra={"watcher": plugin}):
        vkcore.compile(model if isinstance(model, nn.Module) else module_of(model), args, **options)
    return seen


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4).bfloat16()

    def forward(self, ids, scale):
        x = nn.functional.embedding(ids, self.table.weight.float()).sin()
        return (x * scale * ids.shape[0]).sin() + x


@torch.no_grad()
def test_values_equal_eagers_at_each_samples_own_sizes():
    model, short, long, scale = Scaled(), torch.tensor([1, 8]), torch.tensor([3, 0, 2, 2, 5]), torch.randn(4)
    samples = [(short, scale), {"scale": 2 * scale.numpy(), "ids": long}]
    first, second = watch(model, (short, scale), samples, dynamic_shapes=({0: Dim("length")}, None))
    torch.testing.assert_close(first, [model.table(ids).float().sin() for ids in (short, long)])
    torch.testing.assert_close(second, [(first[0] * scale * 2).sin(), (first[1] * scale * 10).sin()])


def test_a_larger_batch_is_cut_to_the_compiled_size():
    x = torch.randn(5, 3)
    (seen,) = watch(lambda x, y: (x + y).sin(), (x[:2], x[0]), [(x, x[1])])
    torch.testing.assert_close(seen, [(x[start : start + 2] + x[1]).sin() for start in (0, 2, 3)])


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sums", torch.zeros(6))

    def forward(self, x):
        self.sums += x
        return self.sums.sin()


def test_each_sample_starts_from_fresh_buffers_of_the_size_that_it_names():
    x, options = torch.ones(1), {"dynamic_buffers": {"sums": {0: Dim("room", min=2, max=8)}}}
    (seen,) = watch(Counting(), (x,), [(x,), {"x": x, "room": 3}], **options)
    torch.testing.assert_close(seen, [torch.ones(6).sin(), torch.ones(3).sin()])
    with pytest.raises(vkcore.VkcoreError, match="size room must be"):
        watch(Counting(), (x,), [{"x": x, "room": 9}], **options)


def test_results_are_dropped_once_no_later_op_reads_them():
    references = []

    def count_alive(arrays):
        references.extend(map(weakref.ref, arrays))
        return sum(reference() is not None for reference in references)

    x = torch.randn(3)
    assert watch(lambda x: x.sin().cos().sin().cos().sin(), (x,), [(x,), (x,)], count_alive) == [2, 2, 2]


def test_random_ops_are_repeatable_and_leave_the_generator_alone():
    x, results = torch.ones(3), []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(watch(lambda x: torch.rand_like(x).sin(), (x,), [(x,)]))
        assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(*results)


IDS, SCALE = torch.tensor([1, 2]), torch.ones(4)


@pytest.mark.parametrize(
    "samples, message",
    [
        ([], "samples is empty"),
        (IDS, "must be a list"),
        (3, "must be a list"),
        ([IDS], r"samples\[0\] does not fit.*Give a tuple"),
        ([(IDS, SCALE), (IDS,)], r"samples\[1\] does not fit.*takes 2 arguments"),
        ([(IDS.float(), SCALE)], "ids has dtype float32"),
        ([(IDS + 100, SCALE)], "embedding.* failed on a sample"),
    ],
)
def test_bad_samples_are_refused(samples, message):
    with pytest.raises(vkcore.VkcoreError, match=message):
        watch(Scaled(), (IDS, SCALE), samples)


def test_methods_are_given_their_samples_by_name():
    model, x = nn.ModuleDict({"a": module_of(torch.sin), "b": module_of(lambda x: (2 * x).sin())}), torch.ones(2)
    methods = {"a": {"args": (x,)}, "b": {"args": (x,)}}
    torch.testing.assert_close(watch(model, None, {"b": [(x,)]}, methods=methods), [[(2 * x).sin()]])
    for samples, message in (([(x,)], "takes a dict"), ({"c": [(x,)]}, "must name some of the methods")):
        with pytest.raises(vkcore.VkcoreError, match=message):
            watch(model, None, samples, methods=methods)
