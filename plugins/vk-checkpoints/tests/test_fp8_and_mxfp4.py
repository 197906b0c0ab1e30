"""The two formats whose reference is Transformers' own code."""

import types

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def quantize(files, **fields):
    """Quantizes the projections, and gives the reference the weights that Transformers reads back."""
    config = transformers.FineGrainedFP8Config(**fields)
    files.settings, owner = config.to_dict(), types.SimpleNamespace(quantization_config=config)
    floats = dict(files.tensors)
    for name in filter(lambda name: "_proj" in name, floats):
        stored = Fp8Quantize(owner).convert({name: floats[name]})
        floats[name] = Fp8Dequantize(owner)._dequantize_one(*stored.values(), torch.float32)
        files.tensors |= stored
    model = type(files.reference).from_pretrained(None, config=files.reference.config, state_dict=floats)
    files.reference = model.requires_grad_(False)


@pytest.mark.parametrize(
    "fields",
    [
        {"weight_block_size": (4, 16)},  # Some matrices then have as many blocks as rows.
        {"weight_block_size": None},
        {"weight_block_size": (32, 32), "scale_fmt": "ue8m0"},
    ],
)
@pytest.mark.parametrize("is_stacked", [False, True])
def test_fp8_is_read_exactly(fields, is_stacked, checkpoint):
    files = checkpoint("qwen3_moe", **EXPERTS)
    if is_stacked:
        files.tensors = files.reference.state_dict()
    quantize(files, **fields)
    model = files.save().load()
    for name, expected in files.reference.named_parameters():
        path, _, attribute = name.rpartition(".")
        assert torch.equal(getattr(model.get_submodule(path), attribute), expected)
        assert hasattr(model.get_submodule(path), f"{attribute}_codes") == ("_proj" in name)


def test_fp8_experts_on_the_gpu(checkpoint):
    files = checkpoint("qwen3_moe", **EXPERTS)
    quantize(files, weight_block_size=(32, 32))
    assert files.assert_runs(files.save().load()).ops["vk.expert_linear"] == 2


def test_mxfp4_experts_on_the_gpu(checkpoint):
    files = checkpoint("gpt_oss", intermediate_size=96, num_local_experts=3, num_experts_per_tok=2)
    files.settings, experts = {"quant_method": "mxfp4"}, files.reference.model.layers[0].mlp.experts
    for name in ("gate_up_proj", "down_proj"):
        key = f"model.layers.0.mlp.experts.{name}"
        count, depth, rows = files.tensors.pop(key).shape
        blocks = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
        scales[0, 0, 0] = 0
        files.tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        getattr(experts, name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    model = files.save().load()
    assert torch.equal(model.model.layers[0].mlp.experts.gate_up_proj, experts.gate_up_proj)
    assert files.assert_runs(model).ops["vk.expert_linear"] == 2
