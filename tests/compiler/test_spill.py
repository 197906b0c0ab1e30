"""Large constants go to temporary files while compiling, and come back unchanged."""

import sys
import tempfile

import pytest
import torch
from torch import nn

import vkcore
from vkcore.compiler import snapshot
from vkcore.program import spill
from vkcore.testing import assert_same


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))

    def forward(self, x):
        return self.layers[2](self.layers[0](x) * self.layers[1](x).sin())


@pytest.fixture
def little_memory(monkeypatch):
    def limit():
        for module, name in ((spill, "IN_MEMORY_BYTES"), (spill, "_FILE_BYTES"), (snapshot, "_IN_MEMORY_BYTES")):
            monkeypatch.setattr(module, name, 200_000)

    return limit


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}], ids=["float", "int4"])
def test_a_spilled_program_is_the_same(options, little_memory, tmp_path):
    module, x = Projections().requires_grad_(False), torch.randn(2, 512)
    vkcore.compile(module, (x,), **options).save(tmp_path / "held.vkp")
    little_memory()
    program, expected = vkcore.compile(module, (x,), **options), module(x)
    assert any(not value.data.flags.writeable for value in program.graph.values() if value.data is not None)
    for weight in module.parameters():
        weight.zero_()
    program.save(tmp_path / "spilled.vkp")
    assert (tmp_path / "spilled.vkp").read_bytes() == (tmp_path / "held.vkp").read_bytes()
    with vkcore.load(program) as model:
        assert_same(model(x), expected, 0.3 if options else 1e-4)


def test_a_missing_temporary_folder_is_explained(little_memory, monkeypatch, tmp_path):
    module, x = Projections(), torch.randn(2, 512)
    vkcore.compile(module, (x,))  # PyTorch's first use needs a temporary folder too
    little_memory()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(vkcore.VkcoreError, match="Set TMPDIR"):
        vkcore.compile(module, (x,))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory as Linux reports it")
def test_spilled_constants_never_add_up_in_memory(python):
    script = """
        from vkcore.program import arrays, spill
        from vkcore.program.graph import Value

        def peak():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))

        spill.IN_MEMORY_BYTES, before = 0, peak()
        with spill.spilling():
            values = [Value.constant(np.full(8 << 20, number, np.uint8)) for number in range(32)]
        print(len({arrays.digest_of(value.data) for value in values}), peak() - before)
    """
    distinct, growth = map(int, python(script).split())
    assert distinct == 32 and growth < 64  # MiB, of 256 that were made and read
