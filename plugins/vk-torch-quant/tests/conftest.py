import pytest
import torch

from vkcore import testing
from vkcore.plugin import WeightFormat


class Net(torch.nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def net():
    """Makes a module from a function of the module and its inputs, and from buffers."""
    return Net


@pytest.fixture
def packed_format():
    """Checks a model against eager and that it holds one packed matrix and no other. Gives that matrix's format."""

    def check(model, *args, **options):
        program = testing.assert_matches_eager(model, args, **options)
        assert not program.report.notes
        layers = [node for node in program.graph.nodes if node.op.startswith(("vk.linear", "vk.embedding"))]
        assert layers and "vkcore.dequantize.default" not in program.report.ops
        matrices = [value for value in program.graph.values() if value.is_constant and value.data.size >= 2048]
        matrices = [value for value in matrices if value is not layers[0]["scales"]]
        assert [value.dtype for value in matrices] == ["uint8"]
        if layers[0].op.endswith("4bit"):
            return WeightFormat(4, 2 * layers[0]["packed"].shape[1] // layers[0]["scales"].shape[1], zero=8)
        return WeightFormat.parse(layers[0]["format"])

    return check
