"""What drivers that are not at hand need of every shader in the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from vkcore.kernel import glsl
from vkcore.kernel.shader import LIBRARY, Shader

ROOT = Path(__file__).parents[2]
SHADERS = [Shader(source.parent, source.stem) for source in glsl.find_sources(ROOT)]
SPIRV_CROSS = os.environ.get("SPIRV_CROSS")
needs_spirv_cross = pytest.mark.skipif(not SPIRV_CROSS, reason="set SPIRV_CROSS to that of scripts/vendor-drivers")


def in_metal(path):
    command = [SPIRV_CROSS, "--msl", "--msl-version", "30000", path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, f"{path}: {done.stderr}"
    return done.stdout


@needs_spirv_cross
def test_every_shader_translates_to_metals_language():
    """MoltenVK does this for each pipeline. It offers no cooperative matrices, so it never sees those shaders."""
    portable = [shader for shader in SHADERS if not shader.interface.has_matrices]
    assert len(portable) > 50
    for shader in portable:
        assert "kernel void main0" in in_metal(shader.path)


@needs_spirv_cross
def test_no_barrier_lies_in_the_branch_of_the_one_thread_that_counts_workgroups():
    text = in_metal(next(shader.path for shader in SHADERS if shader.name == "attend_one"))
    branch = re.search(r"is_last_group\(.*?if \(gl_LocalInvocationID.x == 0u\)\n    \{(.*?)\n    \}", text, re.DOTALL)[
        1
    ]
    assert "atomic_fetch_add" in branch and "barrier" not in branch


def test_every_shader_with_an_infinity_or_nan_has_them_preserved():
    assert [shader.name for shader in SHADERS if glsl.needs_preserving(shader.code)] == []


@pytest.mark.skipif(not (shutil.which("glslc") or "GLSLC" in os.environ), reason="glslc is not installed")
def test_the_build_preserves_an_infinity_unasked(tmp_path, monkeypatch):
    (source := tmp_path / "lowest.comp").write_text(
        (LIBRARY / "copy.comp")
        .read_text()
        .replace("void main() {", "void main() { store_float(0ul, F32, 0u, -INFINITY);")
    )
    glsl.build(source)
    assert not glsl.needs_preserving(source.with_suffix(".spv").read_bytes())
    monkeypatch.setattr(glsl, "_PRESERVE", "")
    glsl.build(source)
    assert glsl.needs_preserving(source.with_suffix(".spv").read_bytes())
