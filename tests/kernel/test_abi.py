"""Python and GLSL agree about their numbers, and SPIR-V that was built for other numbers is refused."""

import re
import struct

import pytest
import torch

from vkcore import VkcoreError
from vkcore.kernel import abi, shader
from vkcore.kernel.shader import LIBRARY, Shader
from vkcore.kernel.standard import COPY
from vkcore.testing import assert_matches_eager


def patched(tmp_path, code):
    (tmp_path / "shaders").mkdir()
    (tmp_path / "shaders/copy.spv").write_bytes(code)
    return Shader(tmp_path / "module.py", "copy")


def test_the_glsl_has_the_same_version_type_codes_and_opcodes():
    assert COPY.interface.abi == abi.ABI_VERSION
    codes = re.search(r"const int NONE = .*;", (LIBRARY / "vkcore.glsl").read_text())[0]
    assert list(map(int, re.findall(r"= (-?\d+)", codes))) == [abi.NO_TYPE, *abi.TYPE_CODES.values()]
    cases = re.findall(r"case (\d+):", (LIBRARY / "formula.glsl").read_text())
    assert list(map(int, cases)) == [opcode for opcode, _ in abi.INSTRUCTIONS.values()]


def test_a_later_version_is_refused_by_name(tmp_path):
    found = list(shader.declarations(COPY.code))
    (name,) = (words[0] for _, opcode, words in found if opcode == 5 and shader.text_of(words[1:]) == "VK_ABI")
    (at,) = (offset + 12 for offset, opcode, words in found if opcode == 50 and words[1] == name)
    later = patched(tmp_path, COPY.code[:at] + struct.pack("<I", 9) + COPY.code[at + 4 :])
    with pytest.raises(VkcoreError, match=r"copy.spv was built for shader ABI 9.*Upgrade vkcore"):
        _ = later.interface


def test_another_header_is_refused_by_name(tmp_path):
    with pytest.raises(VkcoreError, match=r"copy.spv must start with VK_HEADER"):
        _ = patched(tmp_path, COPY.code.replace(b"vk_dispatch", b"vk_whatever")).interface


def test_a_product_rounds_its_halves_to_nearest_and_overflows_to_infinity():
    """Each result is one exact product, so only the rounding of the kernel's store can change it."""
    edges = torch.tensor([65519.0, 65520.0, 976.6, 1 + 2**-11, 1 + 3 * 2**-11, 1.5 * 2**-24, 2**-25, 0.99999])
    factors = torch.cat([edges, -edges, torch.randn(48)])
    x, weight = torch.eye(8)[:, :1].T.expand(9, 8).half(), torch.eye(8)[:1].expand(64, 8).half()

    def scaled(x, weight, factors):
        return (torch.nn.functional.linear(x, weight).float() * factors).half()

    program = assert_matches_eager(scaled, (x.clone(), weight.clone(), factors), tolerance=0)
    assert [node.output.dtype for node in program.graph.nodes if node.epilogue] == ["float16"]
