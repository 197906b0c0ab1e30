"""Writes the layers in this folder with tools that are too heavy, or too old, to install for each run of the tests.

Each file has one layer of 64 outputs and 128 inputs as the tool packed it, the `quantization_config` that describes it,
and under `expected` what the tool's own dequantizer makes of it.

    pip install --no-deps gptqmodel==7.7.0 auto-gptq==0.7.1 autoawq==0.2.9 compressed-tensors==0.12.2
    python make.py

GPTQModel also imports threadpoolctl, device-smi, pypcre, tokenicer, logbar, defuser, dill, pillow and protobuf.
"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import torch

ROWS, DEPTH = 64, 128


def save(name, settings, tensors, expected):
    arrays = {role: tensor.detach().numpy() for role, tensor in tensors.items()}
    expected = expected.detach().float().numpy()
    np.savez_compressed(Path(__file__).parent / name, settings=json.dumps(settings), expected=expected, **arrays)


def without_initializer(*packages):
    """These packages' __init__.py import models that today's Transformers no longer has."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def grid(bits, size, is_symmetric=False, is_shuffled=False, least_zero=0):
    """A linear layer whose weights lie on a grid, with that grid's scales, zero points and group of each column."""
    groups = torch.arange(DEPTH, dtype=torch.int32) // size
    groups = groups[torch.randperm(DEPTH)] if is_shuffled else groups
    scales = ((torch.rand(ROWS, int(groups.max()) + 1) + 0.5) / 2 ** (bits + 1)).half().float()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    zeros = zeros.fill_(2 ** (bits - 1)) if is_symmetric else zeros
    linear = torch.nn.Linear(DEPTH, ROWS, bias=False).requires_grad_(False)
    linear.weight.copy_((torch.randint(2**bits, (ROWS, DEPTH)) - zeros[:, groups]) * scales[:, groups])
    return linear, scales, zeros, groups


def parts(layer, *roles):
    return {role: getattr(layer, role).clone() for role in roles} | {"scales": layer.scales.half()}


def write_gptqmodel(name, bits, size, format="gptq", is_symmetric=False, is_shuffled=False):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    config = QuantizeConfig(bits=bits, group_size=size, sym=is_symmetric, desc_act=is_shuffled, format=format)
    linear, scales, zeros, groups = grid(bits, DEPTH if size < 0 else size, is_symmetric, is_shuffled)
    layer = TorchLinear(bits, size, is_symmetric, is_shuffled, DEPTH, ROWS)
    layer.pack_original(linear, scales, zeros, groups)
    layer.scales = layer.scales.float()
    expected = layer.dequantize_weight().T
    assert torch.equal(expected, linear.weight)
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, config)
    settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
    save(name, settings, parts(layer, "qweight", "qzeros", "g_idx"), expected)


def write_autogptq(name, bits, size):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    # AutoGPTQ cannot store a zero point of 0.
    linear, scales, zeros, groups = grid(bits, size, is_shuffled=True, least_zero=1)
    layer = QuantLinear(bits, size, DEPTH, ROWS, bias=True)
    layer.pack(linear, scales, zeros, groups)
    expected = layer(torch.eye(DEPTH)).T
    assert torch.equal(expected, linear.weight)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": True, "sym": False}
    save(name, settings, parts(layer, "qweight", "qzeros", "g_idx", "bias"), expected)


def write_awq(name, size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros, _ = grid(4, size)
    layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T
    assert torch.equal(expected, linear.weight)
    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True}
    save(name, settings, parts(layer, "qweight", "qzeros"), expected)


def write_activation_order(name):
    """Later versions of compressed-tensors no longer write groups of scattered columns."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    linear, scales, _, groups = grid(4, 32, is_symmetric=True, is_shuffled=True)
    compressor = PackedQuantizationCompressor()
    tensors = compressor.compress_weight(linear.weight, scales, weights, g_idx=groups)
    tensors |= {"weight_scale": scales, "weight_g_idx": groups}
    expected = compressor.decompress_weight(tensors, weights)
    assert torch.equal(expected, linear.weight)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    save(name, config.model_dump(mode="json"), tensors | {"weight_scale": scales.half()}, expected)


if __name__ == "__main__":
    torch.manual_seed(0)
    without_initializer("auto_gptq", "auto_gptq.nn_modules", "awq", "awq.modules.linear")
    write_awq("awq", 32)
    write_autogptq("autogptq_3bit", 3, 64)
    write_autogptq("autogptq_4bit", 4, 32)
    write_activation_order("compressed_actorder")
    write_gptqmodel("gptq_2bit", 2, 16)
    write_gptqmodel("gptq_3bit", 3, 32)
    write_gptqmodel("gptq_4bit", 4, 32)
    write_gptqmodel("gptq_4bit_symmetric", 4, 32, is_symmetric=True)
    write_gptqmodel("gptq_4bit_v2", 4, 64, "gptq_v2", is_shuffled=True)
    write_gptqmodel("gptq_8bit", 8, -1)
