"""Models that torchao itself quantized."""

import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

import vkcore
from vkcore import testing

CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(), 8, 128),
    "int8 in groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64)), 8, 64),
    "int2": (ao.IntxWeightOnlyConfig(torch.int2, ao.PerGroup(16)), 4, 16),
    "int4 with zeros": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC), 4, 32),
    "int5": (ao.IntxWeightOnlyConfig(torch.int5, ao.PerAxis(0)), 5, 128),
    "int4 for CPUs": (PrototypeInt4WeightOnlyConfig(group_size=32), 4, 32),
    "float8": (ao.Float8WeightOnlyConfig(), 8, 128),
    "int4 with int8 activations": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 4, 32),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.float32) for name in CONFIGS), ("int8", torch.bfloat16), ("int4 for CPUs", torch.bfloat16)],
)
def test_a_linear_layer(name, dtype, packed_format):
    config, bits, group_size = CONFIGS[name]
    model = nn.Sequential(nn.Linear(128, 80, dtype=dtype))
    ao.quantize_(model, config)
    found = packed_format(model, torch.randn(2, 3, 128, dtype=dtype))
    assert (found.bits, found.group_size) == (bits, group_size)


def test_nf4(packed_format):
    model = nn.Sequential(nn.Linear(128, 80))
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach(), 64, 16), requires_grad=False)
    assert packed_format(model, torch.randn(3, 128), reference=model)[:2] == (4, 64)


def test_an_embedding():
    model = nn.Sequential(nn.Embedding(80, 128))
    ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), lambda module, _: module is model[0])
    testing.assert_fires("vk-torch-quant", model, (torch.tensor([[3, 79, 0]]),))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e(is_dynamic):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 40)).eval()
    x = torch.randn(2, 3, 6, 6)
    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=is_dynamic)
    quantizer = x86.X86InductorQuantizer().set_module_type_qconfig(nn.Linear, config)
    if not is_dynamic:
        quantizer.set_global(config)
    observed = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    observed(x)
    converted = convert_pt2e(observed)
    program = vkcore.compile(torch.export.export(converted, (x,)), fallback=False)
    with vkcore.load(program) as loaded:
        testing.assert_same(loaded(x), converted(x))
    assert any(op.startswith("vk.linear") for op in program.report.ops)
    assert ["convolutions" in note for note in program.report.notes] == [True] * (not is_dynamic)
