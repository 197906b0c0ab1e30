"""The experts' products, in each spelling, weight format and kernel, beside eager PyTorch."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from vk_linear4bit import dequantized

import vkcore
from vkcore.plugin import Call, PackedWeight, set_packed_weight
from vkcore.runtime.vulkan.physical import PhysicalDevice
from vkcore.testing import assert_does_not_fire, assert_matches_eager

PRODUCT = "vk.expert_linear"


def random_packed(rows, depth, bits, group=32, table=False, offsets=False):
    rng, levels = np.random.default_rng(rows), 1 << bits
    scales = (rng.normal(size=(rows, depth // group)) * 3 / levels / depth**0.5).astype(np.float16)
    parts = {"table": rng.normal(size=levels) * levels / 4} if table else {"zero": levels // 2}
    parts |= {"offsets": scales[::-1].copy()} if offsets else {}
    return PackedWeight.pack(rng.integers(levels, size=(rows, depth), dtype=np.uint8), scales, bits=bits, **parts)


class Experts(nn.Module):
    """A norm, gated experts and a residual. `form` is how the products are spelled."""

    def __init__(self, form, experts=5, width=96, hidden=160, bias=True, interleaved=False, packing=None):
        super().__init__()
        self.form, self.experts, self.interleaved = form, experts, interleaved
        self.limit = 1.5
        self.gains = nn.Parameter(torch.rand(width) + 0.5)
        for name, cols, depth in (("up", 2 * hidden, width), ("down", width, hidden)):
            shape = (experts, depth, cols) if interleaved else (experts, cols, depth)
            setattr(self, name, nn.Parameter(torch.randn(shape) / depth**0.5))
            setattr(self, f"{name}_bias", nn.Parameter(torch.randn(experts, cols) / 4) if bias else None)
            if packing:
                set_packed_weight(self, name, random_packed(experts * cols, depth, **packing))

    def project(self, x, name, chosen):
        stack, bias = getattr(self, name), getattr(self, f"{name}_bias")
        if stack.ndim == 2:
            stack = stack.view(self.experts, -1, x.shape[-1])
            stack = stack.mT if self.interleaved else stack
        if self.form == "all":
            y = torch.bmm(x, stack) if self.interleaved else torch.bmm(stack, x.mT).mT
            return y if bias is None else y + bias[:, None]
        y = torch.bmm(x[:, None], stack[chosen]) if self.interleaved else torch.bmm(stack[chosen], x[..., None])
        y = y.squeeze(1 if self.interleaved else 2)
        return y if bias is None else y + bias[chosen]

    def forward(self, states, chosen, shares):
        x, flat = nn.functional.rms_norm(states, states.shape[-1:], self.gains, 1e-6), chosen.flatten()
        x = x.expand(self.experts, -1, -1) if self.form == "all" else x.repeat_interleave(chosen.shape[1], 0)
        x = self.project(x, "up", flat)
        gate, up = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        x = self.project(nn.functional.silu(gate.clamp(max=self.limit)) * up, "down", flat)
        x = x[chosen, torch.arange(states.shape[0])[:, None]] if self.form == "all" else x.view(*chosen.shape, -1)
        return states + (x * shares[..., None]).sum(1)


def arguments(model, tokens, slots=3):
    """The choices are uneven: expert 1 is never used, and expert 0 needs several tiles. Some count from the end."""
    chosen = torch.randint(-model.experts, model.experts, (tokens, slots))
    chosen[chosen % model.experts == 1] = 0
    dtype = model.gains.dtype
    return (torch.randn(tokens, len(model.gains)) / 4).to(dtype), chosen, torch.rand(tokens, slots).to(dtype)


def check(model, tokens=(1, 67), slots=3, **options):
    shapes = ({0: Dim("tokens", max=max(3, *tokens))},) * 3
    more = [arguments(model, count, slots) for count in tokens]
    return assert_matches_eager(model, arguments(model, 3, slots), more_args=more, dynamic_shapes=shapes, **options)


def computing_ops(program):
    free = ("vk.prepack", "aten.view.default", "aten.sym_size.int")
    return {op: count for op, count in program.report.ops.items() if op not in free}


@pytest.fixture
def shaders(monkeypatch):
    """The names of the shaders that were dispatched."""
    seen, dispatch = set(), Call.dispatch

    def watch(call, shader, **arguments):
        seen.add(shader.name)
        dispatch(call, shader, **arguments)

    monkeypatch.setattr(Call, "dispatch", watch)
    return seen


@pytest.mark.parametrize(
    ("form", "interleaved"), [("all", False), ("all", True), ("gathered", False), ("gathered", True)]
)
def test_a_whole_layer_is_two_products(form, interleaved, shaders):
    program = check(Experts(form, interleaved=interleaved), elementwise=True)
    assert computing_ops(program) == {PRODUCT: 2}
    assert {"matvec_float", "grouped_plain_float"} <= shaders


@pytest.mark.parametrize(
    ("packing", "precision"),
    [
        ({"bits": 4}, "fp32"),
        ({"bits": 4, "offsets": True}, "fp16"),
        ({"bits": 4, "table": True}, "fp16"),
        ({"bits": 6, "group": 16}, "fp16"),
        (None, "fp16"),
    ],
)
def test_each_kind_of_weight(packing, precision, shaders):
    model = Experts("all", interleaved=packing == {"bits": 4}, packing=packing)
    assert computing_ops(check(model, precision=precision)) == {PRODUCT: 2}
    assert "scale_rows" not in shaders  # The weights show that the activations fit halves.


def test_tiles_that_unpack_in_registers(monkeypatch, shaders):
    """On a GPU these counts of tokens reach each shape of tile, and both sizes of the sort."""
    visible, seen = PhysicalDevice.visible_features, []

    def always_direct(device):
        seen.append(features := visible(device))
        return dataclasses.replace(features, tuning=dataclasses.replace(features.tuning, always_direct=True))

    monkeypatch.setattr(PhysicalDevice, "visible_features", always_direct)
    check(Experts("all", packing={"bits": 5, "offsets": True}), tokens=(4, 30, 50, 67, 345), precision="fp16")
    if seen and (seen[-1].known_layout or seen[-1].matrix_size == seen[-1].subgroup_size == 8):
        assert "grouped_direct" in shaders


def test_odd_sizes_in_bfloat16():
    model = Experts("gathered", experts=3, width=21, hidden=7).bfloat16()
    assert check(model, slots=1).report.ops[PRODUCT] == 2


def test_a_sum_too_long_for_shared_memory_over_many_experts():
    model = Experts("all", experts=37, width=32, hidden=2080, bias=False, packing={"bits": 8})
    check(model, tokens=(1,), slots=11, precision="fp16")


def test_activations_beyond_the_range_of_halves():
    model = Experts("all", packing={"bits": 4})
    model.gains.data *= 1e5
    model.limit = 1e9
    check(model, precision="fp16")


@pytest.mark.parametrize(("mode", "bits"), [("int4", 4), ("int8", 8)])
def test_quantizing(mode, bits):
    model, rounded = Experts("all"), Experts("all")
    rounded.load_state_dict(model.state_dict())
    for stack in (rounded.up, rounded.down):
        stack.data = dequantized(stack.data.flatten(0, 1), bits=bits).view_as(stack)
    program = assert_matches_eager(model, arguments(model, 2), reference=rounded, quantize=mode)
    assert computing_ops(program) == {PRODUCT: 2}


def test_results_repeat_and_a_bad_choice_is_refused():
    model = Experts("gathered")
    program = vkcore.compile(model, arguments(model, 3), dynamic_shapes=({0: Dim("tokens", max=90)},) * 3)
    with vkcore.load(program) as loaded:
        for tokens in (1, 90):
            x, chosen, shares = arguments(model, tokens)
            assert torch.equal(loaded(x, chosen, shares), loaded(x, chosen, shares))
            for index in (5, -6, 1 << 32):
                chosen[-1, -1] = index
                with pytest.raises(vkcore.VkcoreError, match=f"index {index} is out of range for 5 experts"):
                    loaded(x, chosen, shares)


def test_with_few_other_plugins():
    program = check(Experts("all"), tokens=(1,), plugins=["vk-aten", "vk-symint", "vk-asserts", "vk-experts"])
    assert program.report.ops[PRODUCT] == 2


class Picked(nn.Module):
    def __init__(self, finish, step):
        super().__init__()
        self.stack, self.finish, self.step = nn.Parameter(torch.randn(3, 32, 8)), finish, step

    def forward(self, x, chosen):
        return self.finish(torch.bmm(x.expand(3, -1, -1), self.stack))[chosen, torch.arange(4)[:, None] * self.step]


def test_experts_with_no_gate_and_no_sum():
    model = Picked(lambda y: y.relu().square(), 1)
    program = assert_matches_eager(model, (torch.randn(4, 32), torch.randint(3, (4, 2))))
    assert computing_ops(program) == {PRODUCT: 1}


def test_calibrating_still_packs_the_experts():
    model = Experts("all")
    plain, calibrated = (
        vkcore.compile(model, arguments(model, 2), quantize="int4", calibration=samples)
        for samples in (None, [arguments(model, 2)])
    )
    assert any(node.op == f"{PRODUCT}/packed" for node in calibrated.graph.nodes)
    assert calibrated.report.ops == plain.report.ops


@pytest.mark.parametrize(("finish", "step"), [(lambda y: y.softmax(0), 1), (lambda y: y.flip(1), 1), (torch.tanh, -1)])
def test_results_that_mix_experts_or_tokens_are_left_alone(finish, step):
    assert_does_not_fire("vk-experts", Picked(finish, step), (torch.randn(4, 32), torch.randint(3, (4, 2))))
