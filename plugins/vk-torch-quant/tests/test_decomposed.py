"""PT2E's ops, against PyTorch's own kernels for them."""

import subprocess
import sys

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch.nn import functional as F

from vkcore import testing

ops = torch.ops.quantized_decomposed
INT8, UINT8 = (-128, 127, torch.int8), (0, 255, torch.uint8)


def parts():
    return {
        "scale": torch.tensor([0.013], dtype=torch.float64),
        "zero": torch.tensor([3]),
        "low": torch.tensor(-100),
        "high": torch.tensor(100),
        "scales": torch.tensor([0.013, 0.25, 0.5, 0.07, 0.031, 0.125]),
        "zeros": torch.tensor([0, 1, -3, 20, 7, 2]),
    }


def per_tensor(x, grid, overload="default", **options):
    codes = getattr(ops.quantize_per_tensor, overload)(x, *grid)
    return codes, getattr(ops.dequantize_per_tensor, overload)(codes, *grid, **options)


def per_channel(x, *grid):
    return (codes := ops.quantize_per_channel(x, *grid)), ops.dequantize_per_channel(codes, *grid)


def per_token(x, scales, zeros):
    codes = ops.quantize_per_token(x, scales, zeros, *INT8)
    return codes, ops.dequantize_per_token(codes, scales, zeros, *INT8, torch.float32)


def per_group(x, *grid):
    codes = ops.quantize_per_channel_group(x, *grid)
    return codes, ops.dequantize_per_channel_group(codes, *grid, torch.float32)


CASES = {
    "int8": lambda m, x: per_tensor(x, (0.013, -5, *INT8)),
    "ties": lambda m, x: per_tensor(x, (0.25, 101, *UINT8)),
    "from half": lambda m, x: per_tensor(x.half(), (0.013, 0, *INT8))[0],
    "to half": lambda m, x: per_tensor(x, (0.25, 0, *INT8), out_dtype=torch.float16),
    "int16": lambda m, x: per_tensor(x, (1e-4, 0, -32768, 32767, torch.int16)),
    "tensor": lambda m, x: per_tensor(x, (m.scale, m.zero, *INT8), "tensor"),
    "tensor2": lambda m, x: per_tensor(x, (m.scale, m.zero, m.low, m.high, torch.int8), "tensor2"),
    "chosen": lambda m, x: per_tensor(x, (*ops.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8), *UINT8), "tensor"),
    "symmetric": lambda m, x: per_tensor(
        x, (*ops.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8), *UINT8), "tensor"
    ),
    "channels": lambda m, x: per_channel(x, m.scales, m.zeros, 0, *INT8),
    "middle channels": lambda m, x: per_channel(x.view(2, 6, 32), m.scales, m.zeros, 1, *INT8),
    "fake": lambda m, x: ops.fake_quant_per_channel(x, m.scales, m.zeros, 0, -128, 127),
    "tokens": lambda m, x: per_token(x, m.scales[:, None], m.zeros[:, None]),
    "chosen tokens": lambda m, x: per_token(x, *ops.choose_qparams_per_token(x, torch.int8)),
    "groups": lambda m, x: per_group(x.view(3, 128), m.scales.view(3, 2), m.zeros.view(3, 2), *INT8, 64),
}


def activations():
    """Half of them lie halfway between two codes of the scales that are powers of two."""
    return torch.cat([torch.randn(6, 32) * 2, torch.randint(-40, 40, (6, 32)) / 8], 1)


@pytest.mark.parametrize("name", CASES)
def test_activations_are_exact(name, net):
    testing.assert_matches_eager(net(CASES[name], **parts()), (activations(),), elementwise=True, tolerance=0, atol=0)


def test_scales_chosen_in_float64_stay_on_the_gpu(net):
    model = net(lambda m, x: per_token(x, *ops.choose_qparams_per_token_asymmetric(x, torch.int8)))
    testing.assert_matches_eager(model, (torch.randn(2, 3, 64),), elementwise=True, tolerance=1e-6, atol=0)


WEIGHTS = {
    "tensor": (lambda m: ops.dequantize_per_tensor(m.q, 0.01, 2, *INT8), 128),
    "channels": (lambda m: ops.dequantize_per_channel(m.q, m.s[:, 0].double(), m.z[:, 0], 0, *INT8), 128),
    "no zeros": (lambda m: ops.dequantize_per_channel(m.q, m.s[:, 0], None, 0, *INT8), 128),
    "groups": (lambda m: ops.dequantize_per_channel_group(m.q, m.s, m.z, *INT8, 32, torch.float32), 32),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize("plain", ["0", "1"])
def test_weights_stay_packed(name, plain, net, packed_format, monkeypatch):
    monkeypatch.setenv("VKCORE_PLAIN_TRACING", plain)
    weight, group_size = WEIGHTS[name]
    codes, zeros = torch.randint(-128, 128, (40, 128), dtype=torch.int8), torch.randint(-20, 20, (40, 4))
    model = net(lambda m, x: F.linear(x, weight(m)), q=codes, s=torch.rand(40, 4), z=zeros)
    assert packed_format(model, torch.randn(3, 128))[:2] == (8, group_size)


LATE = """
import torch, vkcore
from vkcore.testing import module_of
x = torch.ones(4)
vkcore.compile(module_of(torch.neg), (x,))
import torch.ao.quantization.fx._decomposed
quantize = lambda x: torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.5, 0, 0, 255, torch.uint8)
vkcore.compile(module_of(quantize), (x,), fallback=False)
"""


def test_ops_that_are_defined_after_a_first_compile():
    subprocess.run([sys.executable, "-c", LATE], check=True)
