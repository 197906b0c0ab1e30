import gguf
import pytest
import torch
from vk_linear4bit import dequantized

import vkcore


def through_gguf(weight, name):
    kind = gguf.GGMLQuantizationType[name]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def errors(rounded, weight):
    """For each row."""
    return (rounded - weight).double().square().sum(1)


def with_outliers(kind):
    weight = torch.randn(300, 1024)
    if kind == "heavy tails":
        return weight / torch.randn_like(weight).abs().clamp(min=0.02)
    if kind == "uneven columns":
        return weight * torch.randn(1024).exp()
    if kind == "uneven rows":
        return weight * (3 * torch.randn(300, 1)).clamp(max=8).exp()
    if kind == "pruned":
        return weight * (torch.rand_like(weight) < 0.1)
    if kind == "loud columns":
        weight[:, ::100] *= 50
    elif kind == "both signs":
        weight[:, 3::32], weight[:, 4::32] = 100, -60
    else:
        weight[290, 5] = kind
    return weight


@pytest.mark.parametrize("depth", [32, 64, 576, 2048])
def test_the_error_is_well_below_that_of_q4_0(depth):
    weight = torch.randn(200, depth) * 0.02
    assert errors(dequantized(weight), weight).sum() < 0.85 * errors(through_gguf(weight, "Q4_0"), weight).sum()


@pytest.mark.parametrize(
    "kind", ["heavy tails", "uneven columns", "uneven rows", "pruned", "loud columns", "both signs", 30, -1e3, 6e4]
)
def test_outliers_do_no_more_harm_than_in_q4_0(kind):
    weight = with_outliers(kind)
    ours, theirs = errors(dequantized(weight), weight), errors(through_gguf(weight, "Q4_0"), weight)
    assert ours.sum() <= theirs.sum() and (ours <= 2 * theirs).all()


def test_quiet_columns_are_rounded_more_finely():
    weight = torch.randn(256, 512)
    weight[:, 7::64] *= 0.2
    error = (dequantized(weight) - weight).square()
    assert error[:, 7::64].mean() < 0.3 * error.mean()


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("kind", ["heavy tails", "uneven columns", "uneven rows", "pruned", 1, 6e4])
def test_quantizing_again_changes_nothing(kind, group_size):
    once = dequantized(with_outliers(kind), group_size)
    assert torch.equal(dequantized(once, group_size), once)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("codes", [(0, 16), (1, 16), (5, 12), (8, 10), (3, 4)])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_weights_on_a_grid_stay_exact(has_offsets, codes, bits):
    codes = torch.randint(*codes, (40, 8, 32))
    scales, offsets = torch.randn(2, 40, 8, 1)
    for rounding, tolerance in ((torch.float16, 0), (torch.float32, 2e-6)):
        scale, offset = (part.to(rounding).float() for part in (scales, offsets))
        weight = codes * scale + offset if has_offsets else (codes - 8) * scale
        error = dequantized(weight.flatten(1), bits=bits).view_as(weight) - weight
        assert (error.abs() <= tolerance * weight.abs().amax(2, keepdim=True)).all()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1"])
def test_ggufs_weights_stay_exact(name):
    weight = through_gguf(torch.randn(300, 1024) * 0.02, name)
    assert torch.equal(dequantized(weight), weight)


def test_eight_bits_are_as_good_as_q8_0():
    weight = torch.randn(64, 256)
    assert errors(dequantized(weight, bits=8), weight).sum() < 1.02 * errors(through_gguf(weight, "Q8_0"), weight).sum()


@pytest.mark.parametrize("size", [0, 1e-42, 1e-20, 1e-6])
def test_tiny_weights_stay_tiny(size):
    weight = torch.randn(64, 256) * size
    assert (dequantized(weight) - weight).abs().max() <= weight.abs().max()


@pytest.mark.parametrize("element", [1e9, -float("inf"), float("nan")])
def test_a_weight_that_stays_float_is_its_own_reference(element):
    weight = torch.randn(4, 64)
    weight[2, 9] = element
    torch.testing.assert_close(dequantized(weight), weight, rtol=0, atol=0, equal_nan=True)


def test_threads_and_layout_do_not_change_the_result(monkeypatch):
    weight = with_outliers("uneven columns").repeat(4, 1).bfloat16()
    expected = dequantized(weight)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(dequantized(weight.float().T.contiguous().T), expected)


@pytest.mark.parametrize("shape, options", [((2, 33), {}), ((64,), {}), ((2, 64), {"bits": 3})])
def test_bad_arguments_are_refused(shape, options):
    with pytest.raises(vkcore.VkcoreError):
        dequantized(torch.ones(shape), **options)
