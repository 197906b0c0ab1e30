"""Layers that AutoAWQ, AutoGPTQ and GPTQModel packed: see layers/make.py."""

from pathlib import Path

import pytest
import torch

LAYERS = sorted(path.stem for path in Path(__file__).parent.glob("layers/*.npz"))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_read_exactly(name, checkpoint):
    files = checkpoint()
    expected = files.put_layer(name)
    layer = files.save(shards=3).load().model.layers[0].mlp.down_proj
    assert torch.equal(layer.weight, expected)
    assert layer.weight_codes.numel() == expected.numel() // (1 if "8bit" in name else 2)


def test_one_zero_point_needs_no_offsets(checkpoint):
    files = checkpoint()
    files.put_layer("gptq_4bit_symmetric")
    assert files.save().load().model.layers[0].mlp.down_proj.weight_scales.shape == (64, 4 * 2)


def test_groups_come_from_the_shapes_without_g_idx(checkpoint):
    files = checkpoint()
    expected = files.put_layer("gptq_4bit")
    files.settings |= {"bits": 8, "group_size": 128, "dynamic": {".*down_proj": {"bits": 4, "group_size": 32}}}
    del files.tensors["model.layers.0.mlp.down_proj.g_idx"]
    assert torch.equal(files.save().load().model.layers[0].mlp.down_proj.weight, expected)


def test_uneven_groups_are_widened_with_a_warning(checkpoint, capsys):
    files = checkpoint()
    expected = files.put_layer("gptq_4bit_symmetric")
    scales = files.tensors["model.layers.0.mlp.down_proj.scales"].float()
    files.tensors["model.layers.0.mlp.down_proj.g_idx"][0] = 1
    expected[:, 0] = expected[:, 0] / scales[0] * scales[1]
    assert torch.equal(files.save().load().model.layers[0].mlp.down_proj.weight, expected)
    assert "down_proj.weight" in capsys.readouterr().err


def test_activation_order_on_the_gpu(checkpoint):
    files = checkpoint(tie_word_embeddings=True)
    files.reference.model.layers[0].mlp.down_proj.weight.copy_(files.put_layer("autogptq_4bit"))
    assert files.assert_runs(files.save().load()).ops["vk.linear4bit"] == 1


def test_a_transposed_layer_under_an_older_name(checkpoint):
    files = checkpoint("gpt2", n_inner=128)
    files.reference.transformer.h[0].mlp.c_proj.weight.copy_(files.put_layer("awq", "transformer.h.0.mlp.c_proj").T)
    files.tensors = {name.removeprefix("transformer."): tensor for name, tensor in files.tensors.items()}
    files.tensors["h.0.attn.bias"] = torch.ones(1, 1, 4, 4)
    assert files.assert_runs(files.save().load()).ops["vk.linear4bit"] == 1


def test_experts_that_are_stored_apart(checkpoint):
    files = checkpoint("mixtral", hidden_size=128, intermediate_size=64, num_local_experts=11)
    experts = files.reference.model.layers[0].mlp.experts
    for index in range(11):
        names = ("gptq_4bit", "gptq_4bit_symmetric")[:: 1 if index == 2 else -1]
        path = f"model.layers.0.block_sparse_moe.experts.{index}"
        halves = [files.put_layer(name, f"{path}.{part}") for name, part in zip(names, ("w1", "w3"), strict=True)]
        experts.gate_up_proj[index] = torch.cat(halves)
    loaded = files.save(shards=2).load().model.layers[0].mlp.experts
    assert torch.equal(loaded.gate_up_proj, experts.gate_up_proj) and torch.equal(loaded.down_proj, experts.down_proj)
    assert loaded.gate_up_proj_codes.numel() == experts.gate_up_proj.numel() // 2
