"""Models that compressed-tensors quantized, saved and read back itself."""

import copy
import json

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch.nn import functional as F


def weights(**fields):
    return ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**fields))


def preset(name):
    return ct.preset_name_to_scheme(name, ["Linear"])


SCHEMES = {
    "4 bits": weights(num_bits=4, group_size=32),
    "4 bits with zeros": weights(num_bits=4, group_size=16, symmetric=False, actorder="weight"),
    "3 bits with zeros": weights(num_bits=3, group_size=32, symmetric=False),
    "6 bits": weights(num_bits=6, strategy="channel"),
    "8 bits with zeros": weights(num_bits=8, strategy="channel", symmetric=False),
    "one zero": weights(num_bits=8, strategy="tensor", symmetric=False),
    "float8 blocks": weights(num_bits=8, type="float", strategy="block", block_structure=[48, 96]),
    **{name: preset(name) for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4", "MXFP4A16", "MXFP8A16")},
}


def calibrate(layer):
    """Sets the scales and zero points by the range of each block, which LLM Compressor would do."""
    args, (rows, depth) = layer.quantization_scheme.weights, layer.weight.shape
    block = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or depth)
    least, most = (sign * F.max_pool2d(sign * layer.weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    for name, tensor in layer.named_parameters():
        if name.startswith("input_"):
            tensor.data = torch.ones_like(tensor)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.copy_(generate_gparam(least.min(), most.max()))
    scales, zeros = calculate_qparams(least, most, args, getattr(layer, "weight_global_scale", None))
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))


@torch.no_grad()
def compress(files, groups, format=None):
    model = copy.deepcopy(files.reference)
    config = ct.QuantizationConfig(config_groups=copy.deepcopy(groups), ignore=["lm_head", "re:.*k_proj"])
    ct.apply_quantization_config(model, config)
    layers = {path: layer for path, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model, format)
    compressor.compress_model(model)
    compressor.update_config(files.folder)
    files.settings = json.loads((files.folder / "config.json").read_text())["quantization_config"]
    files.tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    compressor.decompress_model(model)
    for path, layer in layers.items():
        files.reference.get_submodule(path).weight.copy_(layer.weight)
    return files.save().load(), layers


def assert_same_weights(model, files, layers, rtol=0):
    for name, expected in files.reference.named_parameters():
        path, _, attribute = name.rpartition(".")
        layer = model.get_submodule(path)
        torch.testing.assert_close(getattr(layer, attribute), expected, rtol=rtol, atol=1e-7)
        assert hasattr(layer, "weight_codes") == (path in layers)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_scheme(name, checkpoint):
    files = checkpoint()
    model, layers = compress(files, {"group_0": SCHEMES[name]})
    assert len(layers) == 6
    # The library rounds the weights of this format to bfloat16.
    assert_same_weights(model, files, layers, rtol=2**-8 if name == "NVFP4" else 0)


def test_narrow_integers_in_bytes(checkpoint):
    files = checkpoint()
    model, layers = compress(files, {"group_0": SCHEMES["4 bits with zeros"]}, "int-quantized")
    assert_same_weights(model, files, layers)
    assert model.model.layers[0].mlp.up_proj.weight_codes.shape == (128, 32)


def test_rows_that_are_no_multiple_of_32(checkpoint, capsys):
    files = checkpoint(intermediate_size=100)
    model, layers = compress(files, {"group_0": weights(num_bits=4, strategy="channel", symmetric=False)})
    assert_same_weights(model, files, layers.keys() - {"model.layers.0.mlp.down_proj"})
    assert "down_proj.weight" in capsys.readouterr().err


def test_mixed_schemes_on_the_gpu(checkpoint):
    files = checkpoint("qwen2")
    targets = {"4 bits with zeros": ["re:.*mlp.*proj"], "6 bits": ["Embedding"], "FP8_DYNAMIC": ["re:.*attn.*proj"]}
    groups = {name: SCHEMES[name].model_copy(update={"targets": names}) for name, names in targets.items()}
    ops = files.assert_runs(compress(files, groups)[0]).ops
    assert {"vk.linear4bit", "vk.embedding6bit", "vk.linear8bit"} <= ops.keys()
    assert "vkcore.dequantize.default" not in ops
