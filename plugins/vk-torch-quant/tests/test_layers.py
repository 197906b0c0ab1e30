"""Hand-written dequantization, in its usual spellings."""

import pytest
import torch
from torch.nn import functional as F

from vkcore import testing
from vkcore.plugin import WeightFormat

ROWS, DEPTH = 40, 128


def codes(low=-128, high=128, dtype=torch.int8, shape=(ROWS, DEPTH)):
    return torch.randint(low, high, shape, dtype=dtype)


def parts():
    return {
        "q": codes(),
        "qt": codes(shape=(DEPTH, ROWS)),
        "u": codes(0, 256, torch.uint8),
        "q4": codes(-8, 8),
        "q6": codes(-20, 20),
        "pairs": codes(0, 256, torch.uint8, (ROWS, DEPTH // 2)),
        "f8": (torch.randn(ROWS, DEPTH) * 50).to(torch.float8_e4m3fn),
        "e5": torch.randn(ROWS, DEPTH).to(torch.float8_e5m2),
        "s": torch.rand(ROWS, 1) + 0.1,
        "z": codes(0, 256, torch.uint8, (ROWS, 1)),
        "gs": torch.rand(ROWS, 4, 1).half().float(),
        "gz": codes(0, 16, torch.int32, (ROWS, 4, 1)),
        "go": torch.randn(ROWS, 4, 1).half().float(),
        "s8": (torch.rand(ROWS, 8) + 0.5).to(torch.float8_e4m3fn),
        "blocks": torch.rand(2, 2),
        "table": torch.randn(16),
        "bias": torch.randn(ROWS),
    }


def nibbles(m):
    return torch.stack([m.pairs & 15, m.pairs >> 4], -1).flatten(1)


def signed_nibbles(m):
    wide = (m.pairs.int()[..., None] >> torch.tensor([0, 4], dtype=torch.int32)) & 15
    return torch.where(wide > 7, wide - 16, wide).flatten(1)


def by_row(bits, zero, **fields):
    return WeightFormat(bits, DEPTH, zero, "float32", **fields)


WEIGHTS = {
    "scale": (lambda m: m.q.float() * m.s, by_row(8, 128)),
    "promotion": (lambda m: m.s * m.q, by_row(8, 128)),
    "division": (lambda m: -m.q / m.s, None),
    "one scale and zero": (lambda m: (m.u.float() - 100) * 0.1, by_row(8, 100)),
    "zero points": (lambda m: (m.u.float() - m.z) * m.s, by_row(8, 0, has_offsets=True)),
    "integer zero points": (lambda m: (m.u.int() - m.z.int()) * m.s, by_row(8, 0, has_offsets=True)),
    "zero points that wrap": (lambda m: (m.u - m.z) * m.s, by_row(8, 0)),
    "subtracted": (lambda m: torch.sub(m.s, m.q * m.s, alpha=2), by_row(8, 128, has_offsets=True)),
    "groups": (lambda m: (m.q4.view(ROWS, 4, -1) * m.gs).flatten(1), WeightFormat(4, 32, 8)),
    "offsets": (lambda m: (m.q4.view(ROWS, 4, -1) * m.gs + m.go).flatten(1), WeightFormat(4, 32, 8, has_offsets=True)),
    "group zeros": (lambda m: ((nibbles(m).view(ROWS, 4, -1) - m.gz) * m.gs).flatten(1), None),
    "repeated scales": (lambda m: m.gs[..., 0].repeat_interleave(32, 1) * m.q6, WeightFormat(6, 32, 32)),
    "transposed": (lambda m: (m.qt.float() * m.s.T).T, by_row(8, 128)),
    "nibbles": (lambda m: (nibbles(m).float() - 8) * m.s, by_row(4, 8)),
    "signed nibbles": (lambda m: signed_nibbles(m) * m.s, by_row(4, 8)),
    "halves of rows": (lambda m: torch.cat([(m.pairs & 15) * m.s, (m.pairs >> 4) * m.s], 1), by_row(4, 0)),
    "table": (lambda m: m.table[nibbles(m).long()] * m.s, by_row(4, 0)),
    "coded scales": (lambda m: m.s8.float().repeat_interleave(16, 1) * m.q4, WeightFormat(4, 16, 8)),
    "float8": (lambda m: m.e5.float() * m.s, by_row(8, 0)),
    "float8 blocks": (
        lambda m: (m.f8.float().view(2, 20, 2, 64) * m.blocks[:, None, :, None]).view(ROWS, DEPTH),
        WeightFormat(8, 64, 0, "float32"),
    ),
    "slice": (lambda m: (m.q * m.s)[3:], by_row(8, 128)),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_weight_stays_packed(name, net, packed_format):
    weight, expected = WEIGHTS[name]
    found = packed_format(net(lambda m, x: F.linear(x, weight(m)), **parts()), torch.randn(3, DEPTH))
    assert expected in (None, found)


LAYERS = {
    "bias": lambda m, x: F.linear(x, m.q * m.s, m.bias),
    "matmul": lambda m, x: x @ (m.qt * m.s.T),
    "addmm": lambda m, x: torch.addmm(m.bias, x[0], (m.q * m.s).T),
    "batches": lambda m, x: torch.bmm(x, (m.qt * m.s.T).expand(2, -1, -1)),
    "on the left": lambda m, x: (m.q * m.s) @ x[0].T,
    "batches on the left": lambda m, x: torch.bmm((m.q * m.s).expand(2, -1, -1), x.mT),
    "scale after": lambda m, x: F.linear(x, m.q.float()) * m.s[:, 0] + m.bias,
    "divisor after": lambda m, x: (x @ m.qt.float()) / m.s.T,
    "scale after a bias": lambda m, x: F.linear(x, m.q.float(), m.bias * 100) * m.s[:, 0],
    "scale for each token": lambda m, x: F.linear(x, m.q.float()) * m.s[:3],
    "product used twice": lambda m, x: (y := F.linear(x, m.q.float())) * m.s[:, 0] - y,
    "int8 product": lambda m, x: torch._weight_int8pack_mm(x[0], m.q, m.s[:, 0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_reads_it_packed(name, net, packed_format):
    packed_format(net(LAYERS[name], **parts()), torch.randn(2, 3, DEPTH))


LOOKUPS = {
    "embedding": lambda m, ids: F.embedding(ids.abs(), m.q * m.s),
    "index": lambda m, ids: (m.q * m.s)[ids],
    "index_select": lambda m, ids: (m.q * m.s).index_select(0, ids[0].abs()),
    "float8 rows": lambda m, ids: m.f8[ids].float() * m.s[ids],
    "tied": lambda m, ids: F.linear(F.embedding(ids.abs(), m.q * m.s), m.q * m.s),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_reads_it_packed(name, net, packed_format):
    packed_format(net(LOOKUPS[name], **parts()), torch.tensor([[0, 39, -2], [7, 7, -30]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves(dtype, net, packed_format):
    model = net(lambda m, x: F.linear(x, m.q.to(x.dtype) * m.s), q=codes(), s=torch.rand(ROWS, 1).to(dtype))
    assert packed_format(model, torch.randn(3, DEPTH).to(dtype)).group_size == DEPTH


def test_a_scale_after_the_product_keeps_it_within_halves(net, packed_format):
    model = net(lambda m, x: (x @ m.q.float().T * m.s).softmax(-1), q=codes(), s=torch.rand(ROWS) * 1e-6)
    found = packed_format(model, torch.randn(2, 20, DEPTH) * 300, precision="fp16")
    assert found.scale_dtype == "float32"


def test_codes_in_words_with_a_dynamic_batch(net):
    def layer(m, x):
        unpacked = (m.words[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None]) & 15
        return x @ ((unpacked.flatten(0, 1) - 8) * m.s)

    model = net(layer, words=codes(-(2**31), 2**31, torch.int32, (64, 256)), s=torch.rand(256))
    shapes = (({0: torch.export.Dim("rows", max=64)},),)
    program = testing.assert_fires(
        "vk-torch-quant", model, (torch.randn(3, 512),), more_args=[(torch.randn(1, 512),)], dynamic_shapes=shapes
    )
    assert sum(program.report.ops.values()) == 1


WORDS = {
    "a broadcast shift": lambda w: (w[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32)).flatten(1) & 15,
    "a shift for each code": lambda w: torch.stack([w >> shift & 15 for shift in range(0, 32, 4)], -1).flatten(1),
    "masks first": lambda w: torch.cat([(w & 15 << shift) >> shift for shift in range(0, 16, 4)] * 2, 1),
}


@pytest.mark.parametrize("name", WORDS)
def test_few_codes_in_words_stay_packed(net, packed_format, name):
    words, scales = codes(-(2**31), 2**31, torch.int32, (ROWS, DEPTH // 8)), torch.rand(ROWS, 1)
    model = net(lambda m, x: F.linear(x, (WORDS[name](m.words) - 8) * m.s), words=words, s=scales)
    assert packed_format(model, torch.randn(3, DEPTH)) == by_row(4, 8)


def test_a_code_in_each_word_stays_packed(net, packed_format):
    model = net(lambda m, x: F.linear(x, m.q.float() * m.s), q=codes(-8, 8, torch.int32), s=torch.rand(ROWS, 1))
    assert packed_format(model, torch.randn(3, DEPTH)) == by_row(4, 8)


UNFIT = {
    "a multiple of 32": lambda m, x: F.linear(x[:, :100], m.q[:, :100] * m.s),
    "runs of 16": lambda m, x: F.linear(x, m.q * m.blocks.flatten().repeat(32)),
    "tanh": lambda m, x: F.linear(x, (m.q * 0.01).tanh()),
    "convolutions": lambda m, x: F.conv1d(x[..., None], (m.q * m.s)[..., None]),
    "rounded to bfloat16": lambda m, x: F.linear(x, (m.q * m.s).bfloat16().float()),
    "more than 8 bits": lambda m, x: F.linear(x, (m.q.int() * m.u) * m.s),
    "not finite": lambda m, x: F.linear(x, m.u * (m.s / 0)).isnan(),
    "single matrix": lambda m, x: x @ (m.q * m.s).view(2, 20, DEPTH).mT,
}


@pytest.mark.parametrize("reason", UNFIT)
def test_what_does_not_fit_is_right_and_noted(reason, net):
    (note,) = testing.assert_matches_eager(net(UNFIT[reason], **parts()), (torch.randn(3, DEPTH),)).report.notes
    assert reason in note and note.endswith((": q.", ": u."))


def test_codes_that_change_are_left_alone(net):
    def layer(m, x):
        m.q.add_(1)
        return F.linear(x, m.q * m.s)

    x = torch.randn(3, DEPTH)
    testing.assert_does_not_fire("vk-torch-quant", net(layer, **parts()), (x,), more_args=[(x,)])


@pytest.mark.parametrize("others", [(), ("vk-aten",), ("vk-linear4bit",)])
def test_it_is_right_with_few_plugins(others, net):
    model = net(lambda m, x: LAYERS["divisor after"](m, x) + LAYERS["batches"](m, x), **parts())
    with testing.isolated_registry("vk-torch-quant", *others):
        testing.assert_fires("vk-torch-quant", model, (torch.randn(2, 3, DEPTH),), fallback=True)
