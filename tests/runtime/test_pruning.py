"""A pruned shader computes what the whole one does, and has lost what its constants rule out."""

import os
import shutil
import struct
from types import SimpleNamespace

import pytest
import torch

from vkcore.kernel import glsl
from vkcore.plugin import OpImpl, ResizeFn, Shader, hookimpl
from vkcore.runtime.vulkan.pruning import prune
from vkcore.testing import assert_matches_eager, isolated_registry

# Each term has a value that looks constant at first sight, or a branch whose removal changes the structure.
SOURCE = """#version 460
#include "vkcore.glsl"
layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint count; };
CONSTANT int MODE = 0;

int rare(int x) { return x * 1234567; }
int choose(int mode, int x) {
    if (mode < 0) return -x;
    switch (mode) {
        case 1: x += 2;
        case 2: return x + 3;
        case 3: x = rare(x); break;
        default: x *= 2;
    }
    return x;
}
int forward(int mode, int x) { return choose(mode, x); }
int changes_argument(int mode, int x) { if (x > 2) mode = 2; return mode == 2 ? 10 : 20; }
void bump(inout int n) { n += 1; }
void set(out int n, int x) { n = x; }
int loops(int mode, int x) {
    int total = 0;
    for (int i = 0; i < x; i++) {
        if (mode == 1) break;
        if (mode == 2 && i == 1) continue;
        if (mode < 0 || i == 3) return total + 100;
        total += i;
    }
    return total;
}

void main() {
    uint i = thread_index();
    if (i >= count) return;
    int x = int(AT_32(x, i)), bumped = MODE, replaced = MODE, twice = MODE;
    bump(bumped);
    set(replaced, x);
    if (x > 3) twice = 2;
    int total = forward(MODE, x) + 3 * choose(2, x) + changes_argument(MODE, x) + loops(MODE, x);
    if (bumped == 2) total += 1000;
    if (replaced == 1) total += 2000;
    if (twice == 2) total += 4000;
    AT_32(y, i) = uint(total);
}
"""


def expected(mode, x):
    chosen = -x if mode < 0 else {1: x + 5, 2: x + 3, 3: x * 1234567}.get(mode, 2 * x)
    looped = 0 if mode == 1 else 100 * (x > 0) if mode < 0 else sum(range(min(x, 3))) + 100 * (x > 3)
    total = chosen + 3 * (x + 3) + (10 if x > 2 or mode == 2 else 20) + looped - (mode == 2 and x > 1)
    return total + 1000 * (mode == 1) + 2000 * (x == 1) + 4000 * (x > 3 or mode == 2)


@pytest.fixture(scope="module")
def shader(tmp_path_factory):
    if not (os.environ.get("GLSLC") or shutil.which("glslc")):
        pytest.skip("building shaders needs glslc")
    folder = tmp_path_factory.mktemp("pruning") / "shaders"
    folder.mkdir()
    (folder / "branches.comp").write_text(SOURCE)
    glsl.build(folder / "branches.comp")
    return Shader(folder, "branches")


@pytest.mark.parametrize("mode", [-1, 0, 1, 2, 3])
def test_results_are_those_of_the_whole_shader(shader, mode):
    def build(call, x):
        tensors = {"reads": {"x": call.dense(x)}, "writes": {"y": call.output()}}
        call.dispatch(shader, threads=x.numel, params={"count": x.numel}, constants={"MODE": mode}, **tensors)

    hooks = SimpleNamespace(
        vk_op_impl=hookimpl(lambda: [OpImpl("aten.neg.default", build)]),
        vk_resize_fn=hookimpl(lambda: [ResizeFn("aten.neg.default", lambda x: x.shape)]),
    )
    results = torch.tensor([expected(mode, x) for x in range(7)], dtype=torch.int32)
    with isolated_registry(extra={"branches": hooks}):
        assert_matches_eager(torch.neg, (torch.arange(7, dtype=torch.int32),), reference=lambda x: results)


@pytest.mark.parametrize("mode", [-1, 2, 3])
def test_a_constant_is_followed_through_calls(shader, mode):
    number = shader.interface.constants["MODE"][0]
    pruned = prune(shader.code, [(number, struct.pack("<i", mode))])
    assert b"rare(" in shader.code and (b"rare(" in pruned) == (mode == 3)
