import gguf
import torch
from vk_linear4bit import dequantized


def test_weights_equal_those_of_ggufs_q4_0():
    weight = torch.randn(9, 256)
    weight[0] = 0
    kind = gguf.GGMLQuantizationType.Q4_0
    assert torch.equal(
        dequantized(weight), torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    )
