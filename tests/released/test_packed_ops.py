"""A plugin for the 4-bit ops of release 0.1.0 gets the arguments that they had then, and only weights of that form."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vk_linear4bit import dequantized

import vkcore
from vkcore.plugin import HostOp, Pass, Value, hookimpl
from vkcore.testing import assert_matches_eager, first_departure, isolated_registry

LINEAR, EMBEDDING = "vk.linear4bit", "vk.embedding4bit"
ELEMENT_OF_NIBBLE = [0, 2, 4, 6, 1, 3, 5, 7]


def unpacked(packed, scales):
    assert (packed.dtype, scales.dtype) == (np.uint8, np.float16)
    levels = np.empty((packed.size // 4, 8), np.float32)
    levels[:, ELEMENT_OF_NIBBLE] = np.stack([packed & 15, packed >> 4], -1).reshape(-1, 8)
    return ((levels.reshape(*scales.shape, -1) - 8) * scales[..., None]).reshape(len(packed), -1)


def run_linear(x, packed, scales, bias):
    return x @ unpacked(packed, scales).T + (0 if bias is None else bias)


def run_embedding(indices, packed, scales):
    return unpacked(packed, scales)[indices]


def fold_negation(graph, context):
    """Reads a node of the old form, and writes one."""
    count = 0
    for node in graph.find(LINEAR):
        x, packed, scales, bias = node.args
        if bias is None and (user := graph.sole_user(node.output)) and user.op == "aten.neg.default":
            graph.edit(user, op=LINEAR, args=(x, packed, Value.constant(-scales.data), None))
            count += 1
    return count


KERNELS = SimpleNamespace(
    vk_op_impl=hookimpl(lambda: [HostOp(LINEAR, run_linear, priority=5), HostOp(EMBEDDING, run_embedding, priority=5)])
)
PASSES = SimpleNamespace(vk_pass=hookimpl(lambda: [Pass("negate", fold_negation, after=["quantize"])]))


class Layers(torch.nn.Module):
    """Each kind of layer twice: with weights on the released grid, and with weights that need offsets."""

    def __init__(self, group_size):
        super().__init__()
        self.tables = torch.nn.ModuleList(torch.nn.Embedding(10, 256) for _ in range(2))
        self.linears = torch.nn.ModuleList(torch.nn.Linear(256, 12, bias=False) for _ in range(2))
        for layer in self.tables[0], self.linears[0]:
            levels = torch.randint(-8, 8, (layer.weight.numel() // group_size, group_size))
            levels[:, 0] = -8
            layer.weight.data = (levels * torch.randint(1, 9, (len(levels), 1)) / 64).view_as(layer.weight)

    def forward(self, indices):
        rows = [table(indices) for table in self.tables]
        return [-linear(torch.nn.functional.layer_norm(x, [256])) for linear, x in zip(self.linears, rows, strict=True)]


def compiled_with(hooks, group_size=32, **options):
    model = Layers(group_size)
    reference = copy.deepcopy(model)
    for weight in reference.parameters():
        weight.data = dequantized(weight, group_size)
    # The name sorts before vk-linear4bit, so the pass runs as early as its order allows.
    with isolated_registry("vk-aten", "vk-linear4bit", extra={"acme": hooks}):
        options |= {"reference": reference, "quantize": "int4", "group_size": group_size}
        return assert_matches_eager(model, (torch.tensor([3, 9, 0]),), **options)


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_its_kernels_get_the_weights_that_they_can_read(group_size):
    program = compiled_with(KERNELS, group_size)
    assert sorted(node.op for node in program.graph.nodes if node.plugin == "acme") == [EMBEDDING, LINEAR]
    assert program.report.ops[LINEAR] == program.report.ops[EMBEDDING] == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_its_pass_reads_and_writes_four_arguments(precision):
    report = compiled_with(PASSES, precision=precision).report
    assert (report.rewrites["acme"], report.ops[LINEAR], report.ops[EMBEDDING]) == (1, 2, 2)


def test_a_program_still_finds_the_released_names():
    layer, x = torch.nn.Linear(64, 8), torch.randn(3, 64)
    assert vkcore.compile(layer, (x,), quantize="int4").report.ops[LINEAR] == 1
    assert first_departure(layer, (x,), quantize="int4").op == LINEAR
