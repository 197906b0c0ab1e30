"""Any subset of plugins, in any order, gives the right answer."""

import copy
import random

import importlib_metadata
import pytest
import torch
from torch import nn
from torch.nn import functional
from vk_linear4bit import dequantized
from vk_llm.sampling import GREEDY
from vk_llm.torch_op import sample

import vkcore
from vkcore.testing import assert_same

PLUGINS = ["vk-asserts", "vk-aten", "vk-attention", "vk-conv", "vk-fusion", "vk-linear4bit", "vk-llm"]
PLUGINS += ["vk-prepack", "vk-rope", "vk-squeeze", "vk-symint"]
BATCH, HEADS, HEAD, WIDTH, CONTEXT, VOCABULARY = 2, 2, 16, 32, 12, 40


class Everything(nn.Module):
    """Work for each plugin: a decoder layer with a cache, then a convolution, a head on the last position, sampling."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH, eps=1e-6)
        self.q, self.k, self.v, self.gate, self.up, self.pool = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.conv = nn.Sequential(nn.Conv1d(WIDTH, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU())
        self.conv[1].running_mean.normal_()
        self.register_buffer("angles", torch.randn(CONTEXT, HEAD // 2).repeat(1, 2))
        self.register_buffer("keys", torch.zeros(BATCH, HEADS, CONTEXT, HEAD))
        self.register_buffer("values", torch.zeros(BATCH, HEADS, CONTEXT, HEAD))
        self.register_buffer("greedy", torch.frombuffer(bytearray(GREEDY.encode(0)), dtype=torch.int64))
        for weight in self.parameters():
            if weight.ndim == 2:  # quantizing these again changes nothing, so every subset has the same answer
                weight.data = dequantized(weight)

    def forward(self, ids, input_pos):
        start, length = input_pos.item(), ids.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= CONTEXT)
        positions, angles = torch.arange(length) + input_pos, self.angles.narrow(0, start, length)

        def rotated(x):
            return x * angles.cos() + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * angles.sin()

        x = self.embedding(ids)
        q, k, v = (
            layer(self.norm(x)).unflatten(2, (HEADS, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        self.keys.index_copy_(2, positions, rotated(k))
        self.values.index_copy_(2, positions, v)
        mask = torch.arange(CONTEXT) <= positions[:, None]
        x = x + functional.scaled_dot_product_attention(rotated(q), self.keys, self.values, mask).transpose(
            1, 2
        ).flatten(2)
        x = x + functional.silu(self.gate(x)) * self.up(x)
        logits = self.head(self.pool(x[:, -1:]).relu())
        return logits, self.conv(x.transpose(1, 2)), sample(logits[0, 0], self.greedy), start + length


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return Everything().eval()


@pytest.fixture(scope="module")
def exported(module):
    example = torch.zeros(BATCH, 3, dtype=torch.int64), torch.tensor(0)
    return torch.export.export(module, example, dynamic_shapes=({1: torch.export.Dim("length", max=8)}, None))


def compile_with(exported, plugins, **options):
    options |= {"quantize": "int4"} if "vk-linear4bit" in plugins else {}
    return vkcore.compile(exported, plugins=plugins, **options)


def check(module, exported, plugins, tmp_path, precision="fp32"):
    program = compile_with(exported, plugins, precision=precision)
    program.save(tmp_path / "model.vkp")
    reference = copy.deepcopy(module)
    with vkcore.load(tmp_path / "model.vkp") as loaded, torch.no_grad():
        for start, length in [(0, 5), (5, 1), (6, 1)]:
            args = torch.randint(VOCABULARY, (BATCH, length)), torch.tensor(start)
            assert_same(loaded(*args), reference(*args), 1e-4 if precision == "fp32" else 1e-2)
            with pytest.raises(vkcore.VkcoreError):
                loaded(args[0], torch.tensor(CONTEXT))
    return program.report


def test_with_all_each_plugin_has_work(module, exported, tmp_path):
    report = check(module, exported, PLUGINS, tmp_path)
    assert (report.partitions, report.cpu_ops) == (1, {})
    program = compile_with(exported, PLUGINS)
    assert [use.name for use in program.plugins if use.rewrites or use.role == "needed"] == PLUGINS


def test_with_none_pytorch_runs_it_and_the_report_says_so(module, exported, tmp_path):
    report = check(module, exported, [], tmp_path)
    assert report.partitions == 0 and "everything runs in PyTorch" in str(report)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_without_one(module, exported, tmp_path, plugin):
    check(module, exported, [name for name in PLUGINS if name != plugin], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", PLUGINS)
def test_with_only_one(module, exported, tmp_path, plugin):
    check(module, exported, [plugin], tmp_path)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 60))])
def test_random_subsets_in_random_orders(module, exported, tmp_path, seed):
    draw = random.Random(seed)
    check(module, exported, draw.sample(PLUGINS, draw.randint(2, 10)), tmp_path, ("fp32", "fp16")[seed % 2])


def test_order_changes_no_byte(exported, tmp_path, monkeypatch):
    """Neither the order of `plugins=`, nor that in which they are discovered."""
    entries, contents = list(importlib_metadata.entry_points(group="vkcore")), set()
    monkeypatch.setattr(importlib_metadata, "entry_points", lambda group: entries)
    for seed in range(3):
        draw = random.Random(seed)
        draw.shuffle(entries)
        compile_with(exported, draw.sample(PLUGINS, len(PLUGINS))).save(tmp_path / "model.vkp")
        contents.add((tmp_path / "model.vkp").read_bytes())
    assert len(contents) == 1
