import functools
from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as sdpa

import vkcore
from vkcore.plugin import OpSchema, Trait, hookimpl
from vkcore.testing import assert_matches_eager, isolated_registry

assert_matches_elementwise = functools.partial(assert_matches_eager, elementwise=True)

BATCH, HEADS, KV_HEADS, CAPACITY = 2, 6, 2, 300


def rotate_half(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def rotate_pairs(x, cos, sin):
    first, second = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(3)


class Layer(torch.nn.Module):
    def __init__(self, rotation, dim, window):
        super().__init__()
        self.rotation, self.window = rotation, window
        self.q_norm = self.k_norm = torch.nn.Identity()
        self.register_buffer("keys", torch.randn(BATCH, KV_HEADS, CAPACITY, dim))
        self.register_buffer("values", torch.randn(BATCH, KV_HEADS, CAPACITY, dim))
        self.register_buffer("rates", torch.rand({"pairs": dim // 2, "partial": dim // 2}.get(rotation, dim)))

    def forward(self, packed, positions):
        q, k, v = packed.split([HEADS, KV_HEADS, KV_HEADS], 2)
        angles = (positions[:, None] * self.rates)[None, None]
        cos, sin = angles.cos(), angles.sin()
        q, k = self.q_norm(q), self.k_norm(k)
        if self.rotation == "pairs":
            cos, sin = cos.transpose(1, 2), sin.transpose(1, 2)
            q, k = rotate_pairs(q, cos, sin), rotate_pairs(k, cos, sin)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.rotation == "half":
            q, k = rotate_half(q, cos, sin), rotate_half(k, cos, sin)
        if self.rotation == "partial":
            n = len(self.rates)
            q, k = (torch.cat([rotate_half(x[..., :n], cos, sin), x[..., n:]], -1) for x in (q, k))
        self.keys.index_copy_(2, positions, k)
        self.values[:, :, positions] = v
        distance = positions[:, None] - torch.arange(CAPACITY)
        k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (self.keys, self.values))
        return sdpa(q, k, v, (distance >= 0) & (distance < self.window))


def step(start, count, dim):
    return torch.randn(BATCH, count, HEADS + 2 * KV_HEADS, dim), torch.arange(start, start + count)


def dynamic():
    length = Dim("length", max=200)
    return {1: length}, {0: length}


@pytest.mark.parametrize(
    ("rotation", "dim", "window", "precision"),
    [
        ("half", 64, CAPACITY, "fp16"),
        ("half", 16, CAPACITY, "fp32"),
        ("pairs", 32, 140, "fp16"),
        ("partial", 24, 5, "fp32"),
        ("none", 12, CAPACITY, "fp16"),
    ],
)
def test_prefill_then_decode_to_the_end_of_the_cache(rotation, dim, window, precision):
    steps = [(7, 1), (8, 119), (127, 1), (128, 1), (129, 170), (299, 1), (0, 1)]
    program = assert_matches_elementwise(
        Layer(rotation, dim, window),
        step(0, 7, dim),
        more_args=[step(*where, dim) for where in steps],
        dynamic_shapes=dynamic(),
        precision=precision,
        # A result is an average of values near 1, so rounding those to float16 leaves an error that does not shrink.
        atol=5e-3 if precision == "fp16" else None,
    )
    assert program.report.ops["vk.cached_attention"] == 1
    assert not {"vk.rope", "aten.index_put.default", "aten.expand.default"} & program.report.ops.keys()


def normed_layer(rotation, dim, k_eps=1e-3):
    layer = Layer(rotation, dim, CAPACITY)
    layer.q_norm = torch.nn.RMSNorm(dim, 1e-3)
    layer.k_norm = torch.nn.RMSNorm(dim, k_eps, elementwise_affine=rotation != "pairs")
    for weight in layer.parameters():
        weight.data.uniform_(0.5, 1.5)
    return layer


@pytest.mark.parametrize(
    ("rotation", "dim", "precision"),
    [
        ("half", 256, "fp16"),
        ("half", 40, "fp32"),
        ("half", 6, "fp32"),
        ("pairs", 24, "fp32"),
        ("pairs", 10, "fp32"),
        ("partial", 24, "fp32"),
        ("partial", 48, "fp16"),
        ("none", 16, "fp32"),
    ],
)
def test_norms_of_heads_are_fused(rotation, dim, precision):
    def scaled(start, count, size):
        packed, positions = step(start, count, dim)
        packed[:, :, : HEADS + KV_HEADS] *= size
        return packed, positions

    program = assert_matches_elementwise(
        normed_layer(rotation, dim),
        step(0, 7, dim),
        # Before its norm a head may be too large for float16, or so small that eps counts.
        more_args=[scaled(7, 1, 1e6), scaled(8, 3, 1e6), scaled(11, 3, 0.01), scaled(299, 1, 0.01)],
        dynamic_shapes=dynamic(),
        precision=precision,
        atol=5e-3 if precision == "fp16" else None,
    )
    assert program.report.ops["vk.cached_attention"] == 1
    assert not {"vk.rope", "vk.rms_norm"} & program.report.ops.keys()


@pytest.mark.parametrize(("k_eps", "disable"), [(0.5, []), (1e-3, ["vk-attention:head-norms"])])
def test_norms_stay_apart_if_they_differ_or_the_pass_is_off(k_eps, disable):
    program = assert_matches_elementwise(normed_layer("half", 16, k_eps), step(0, 7, 16), disable=disable)
    assert program.report.ops["vk.rms_norm"] == 2


def test_decode_records_once_and_a_position_past_the_end_writes_nothing():
    program = vkcore.compile(Layer("half", 16, CAPACITY), step(0, 7, 16), dynamic_shapes=dynamic(), fallback=False)
    with vkcore.load(program) as model:
        for position in range(3):
            model(*step(position, 1, 16))
        assert model.stats["recordings"] == 1
        before = model.read_buffer("keys"), model.read_buffer("values")
        for start, count in ((CAPACITY, 1), (CAPACITY - 2, 3)):
            with pytest.raises(vkcore.VkcoreError, match=f"position {CAPACITY} is out of range") as caught:
                model(*step(start, count, 16))
            assert "reset" not in str(caught.value)
        assert (model.read_buffer("keys") == before[0]).all() and (model.read_buffer("values") == before[1]).all()


@pytest.mark.parametrize("feature", ["grouped-heads", "cache-write", "cache-rotation"])
def test_each_pass_can_be_switched_off(feature):
    options = {"dynamic_shapes": dynamic(), "disable": [f"vk-attention:{feature}"]}
    program = assert_matches_elementwise(
        Layer("half", 16, CAPACITY), step(0, 7, 16), more_args=[step(7, 1, 16)], **options
    )
    assert program.report.ops["vk.rope"] == 2


class Ring(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(1, 1, 5, 8))
        self.register_buffer("values", torch.randn(1, 1, 5, 8))

    def forward(self, x, positions):
        self.keys[:, :, positions], self.values[:, :, positions] = x, x * 2
        return sdpa(x, self.keys, self.values)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_negative_positions_count_from_the_end(dtype):
    program = assert_matches_elementwise(Ring(), (torch.randn(1, 1, 2, 8), torch.tensor([-1, 1], dtype=dtype)))
    assert program.report.ops["vk.cached_attention"] == 1


def test_of_rows_with_one_position_the_last_wins():
    packed, _ = step(0, 290, 8)
    padded = torch.arange(290).clamp(max=3)
    program = assert_matches_elementwise(
        Layer("none", 8, CAPACITY), (packed, padded), more_args=[(-packed, padded.flip(0))]
    )
    assert program.report.ops["vk.cached_attention"] == 1


@torch.library.custom_op("attention_tests::turn", mutates_args=())
def turn(rotated: int, sin: torch.Tensor, cos: torch.Tensor, x: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """A third party's rotary embedding, with its arguments in an order of its own."""
    return rotate_half(x, cos, sin).contiguous()


turn.register_fake(lambda rotated, sin, cos, x, interleaved: x.new_empty(x.shape))
TURN = "attention_tests.turn.default"


class Turning(Ring):
    def forward(self, q, k, angles, positions):
        q, k = (turn(8, angles.sin(), angles.cos(), x, False) for x in (q, k))
        self.keys[:, :, positions], self.values[:, :, positions] = k, k.new_ones(k.shape) * angles
        return sdpa(q, self.keys, self.values)


@pytest.mark.parametrize("traits", [[Trait.ROTARY_EMBEDDING], []])
def test_a_third_partys_rotation_is_fused_if_it_has_the_trait(traits):
    schema = OpSchema(TURN, ["rotated", "sin", "cos", "x", "interleaved"], traits=traits)
    args = (*torch.randn(2, 1, 1, 2, 8), torch.randn(2, 8), torch.tensor([3, 1]))
    with isolated_registry(
        "vk-aten", "vk-attention", extra={"third": SimpleNamespace(vk_op_impl=hookimpl(lambda: [schema]))}
    ):
        program = assert_matches_elementwise(Turning(), args, fallback=not traits)
    assert program.report.ops["vk.cached_attention"] == 1
    assert len(program.graph.find(TURN)) == (0 if traits else 2)
