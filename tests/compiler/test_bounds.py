"""Under precision="fp16", activations beyond float16's range give right results, and others cost nothing extra."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from vk_linear4bit import dequantized
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.compiler.bounds import Bounds
from vkcore.plugin import Bound, PackedWeight, Value, set_packed_weight
from vkcore.records import PassContext
from vkcore.registry.selection import for_compile
from vkcore.testing import assert_matches_eager, assert_same


def flagged(program):
    return sorted(node.op for node in program.graph.nodes if node.exceeds_half)


def decoder():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "vocab_size": 64}
    config = transformers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, initializer_range=0.1, **sizes)
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_(dequantized(weight))
    return model


def loud_gate(layer):
    layer.mlp.gate_proj.weight[3] *= 4096
    layer.mlp.up_proj.weight[3] *= 4096


def loud_values(layer):
    layer.self_attn.v_proj.weight[3] *= 2**17


def loud_norm(layer):
    layer.post_attention_layernorm.weight[3] = 1e6


@pytest.mark.parametrize(
    ("change", "quantize", "count"),
    [(None, "int4", 0), (loud_gate, "int4", 1), (loud_gate, None, 1), (loud_values, "int4", 2), (loud_norm, None, 2)],
)
def test_a_decoder_with_one_loud_channel(change, quantize, count, tmp_path):
    model, ids = decoder(), torch.randint(64, (1, 13))
    if change:
        change(model.model.layers[0])
    program = compile_decoder(model, context=16, quantize=quantize, precision="fp16", fallback=False)
    assert len(flagged(program)) == count
    program.save(tmp_path / "model.vkp")
    with vkcore.load(tmp_path / "model.vkp") as loaded:
        steps = Decoder(loaded, context=16, prepare=False)
        for start, end in ((0, 12), (12, 13)):
            list(steps.generate(ids[0, start:end].tolist(), 1, position=start))
            assert_same(torch.as_tensor(steps.logits()), model(ids[:, :end]).logits[0, -1], 1e-2)


@pytest.mark.parametrize(("depth", "quantize"), [(37, None), (64, "int4")])
def test_each_row_of_an_input_keeps_its_own_range(depth, quantize):
    layer = nn.Linear(depth, 9, bias=False)
    if quantize:
        layer.weight.data = dequantized(layer.weight.data)
    x = torch.randn(7, depth) * torch.tensor([1e-30, 1e-8, 0, 1, 1e6, 1e30, torch.nan])[:, None]
    program = vkcore.compile(layer, (x,), precision="fp16", quantize=quantize, fallback=False)
    with vkcore.load(program) as model, torch.no_grad():
        for row, expected in zip(model(x), layer(x), strict=True):
            assert_same(row, expected, 5e-3)


def test_an_encoder_needs_no_scaling_after_its_first_norm():
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, "gelu", batch_first=True, norm_first=True).eval()
    assert flagged(assert_matches_eager(layer, (torch.randn(1, 9, 32) * 1e6,), precision="fp16")) == []


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_projections_bound_is_reached_but_not_passed(is_packed):
    rng = np.random.default_rng(0)
    gains, scales = rng.normal(size=64).astype(np.float32), rng.random((5, 2), np.float32)
    codes = rng.integers(2, size=(5, 64), dtype=np.uint8) * 15
    weight = PackedWeight.pack(codes, scales, bits=4, offsets=-7.5 * scales)
    rows = weight.dequantize() * gains
    worst = (rows / np.sqrt((rows**2).mean(1, keepdims=True)) * rows).sum(1).max()
    normalized = Bound.of_norm(Value("float32", (64,)), Value.constant(gains))
    bound = normalized.projected(weight if is_packed else Value.constant(weight.dequantize()))
    assert bound.peak == pytest.approx(worst, rel=1e-5)


@pytest.mark.parametrize("disable", [[], ["vk-fusion"]])
def test_no_result_passes_its_bound(disable):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.layer = nn.LayerNorm(8), nn.Linear(8, 8)
            self.norm.weight.data.normal_(), self.norm.bias.data.normal_()

        def forward(self, x):
            x = self.norm(x)
            gate = nn.functional.silu(self.layer(x)) * x / 0.5
            return x, gate, self.layer(x.T), self.layer(gate.relu() - 3), x.clamp(min=9), torch.where(x > 0, x, gate)

    block, context = Block(), PassContext("fp32", {}, for_compile(None, ()), print, None)
    graph = vkcore.compile(block, (torch.randn(8, 8),), disable=["vk-prepack", *disable]).graph
    peaks = [Bounds(context)(value).peak for value in graph.outputs]
    for x in (torch.eye(8), -torch.eye(8), torch.eye(8)[:1].expand(8, 8), torch.randn(8, 8) ** 5):
        assert all(y.abs().max() <= peak < np.inf for y, peak in zip(block(x), peaks, strict=True))


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_packed_weight_beyond_the_range_of_halves(has_norm):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(16, size=(9, 32), dtype=np.uint8), np.full((9, 1), 1e5, np.float32)
    layer = nn.Linear(32, 9, bias=False)
    set_packed_weight(layer, "weight", PackedWeight.pack(codes, scales, bits=4, zero=8))
    model = nn.Sequential(nn.LayerNorm(32), layer) if has_norm else layer
    assert "may not fit float16" in str(assert_matches_eager(model, (torch.randn(40, 32),), precision="fp16").report)
