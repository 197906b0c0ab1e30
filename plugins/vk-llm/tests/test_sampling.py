import itertools
import math

import numpy as np
import pytest
import torch
from vk_llm.sampling import GREEDY, Sampling
from vk_llm.torch_op import sample

import vkcore
from vkcore.testing import module_of


def settings(sampling, position=0):
    return torch.frombuffer(bytearray(sampling.encode(position)), dtype=torch.int64)


@pytest.fixture(scope="module")
def program():
    count = torch.export.Dim("count", min=1, max=1 << 20)
    module = module_of(lambda logits, words: sample(logits, words))
    example = (torch.randn(9), settings(GREEDY))
    return vkcore.compile(module, example, dynamic_shapes=({0: count}, None), fallback=False, plugins=["vk-llm"])


@pytest.fixture(scope="module")
def on_gpu(program):
    with vkcore.load(program) as model:
        yield lambda logits, sampling, position=0: int(model(logits, settings(sampling, position)))


@pytest.mark.parametrize("count", [1, 3, 1024, 1025, 50257, 262144, 1 << 20])
def test_greedy_is_argmax(on_gpu, count):
    for place in {0, count // 2, count - 1}:
        logits = torch.randn(count) - 20
        logits[place] = -3
        assert on_gpu(logits, GREEDY) == place


def test_first_of_equal_logits_wins(on_gpu):
    logits = torch.full((5000,), -torch.inf)
    logits[[1500, 1501, 4999]] = torch.tensor([-0.0, 0.0, 0.0])
    assert on_gpu(logits, GREEDY) == 1500


@pytest.mark.parametrize("count", [5, 3001, 50257])
def test_draws_equal_pytorchs(on_gpu, count):
    drawn = set()
    filters = itertools.product([0.3, 1.0, 5.0], [0, 1, 3, 700, 10**12], [1.0, 0.95, 0.4, 1e-12])
    for seed, (temperature, top_k, top_p) in enumerate(filters):
        logits, sampling = torch.randn(count) * 2, Sampling(temperature, top_k, top_p, seed)
        token = on_gpu(logits, sampling, seed)
        assert token == sample(logits, settings(sampling, seed)), sampling
        drawn.add(token == logits.argmax().item())
    assert drawn == {True, False}


def test_filters_the_largest_vocabulary(on_gpu):
    logits, sampling = torch.randn(1 << 20), Sampling(1.0, 300_000, 0.5, seed=3)
    assert on_gpu(logits, sampling) == sample(logits, settings(sampling)) != logits.argmax()


@pytest.mark.parametrize("sampling", [Sampling(0.7), Sampling(2.0, top_k=4), Sampling(1.5, top_k=6, top_p=0.8)])
def test_frequencies_are_those_of_transformers(program, sampling):
    import transformers

    logits = torch.tensor([0.5, 2.0, -1.0, 1.0, -torch.inf, 0.0, 1.5, -0.5])
    scores = logits[None] / sampling.temperature
    scores = transformers.TopKLogitsWarper(sampling.top_k or 8)(None, scores)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(0).numpy()
    draws = 1000
    with vkcore.load(program, check=False) as model:
        counts = np.bincount([model(logits, settings(sampling, at)).item() for at in range(draws)], minlength=8)
    assert np.all(abs(counts - draws * expected) <= 4 * np.sqrt(draws * expected * (1 - expected)))


def test_tiny_temperature_is_greedy(on_gpu):
    logits = torch.randn(2000) * 50
    for temperature in (1e-30, 1e-40, 1e-60):
        assert on_gpu(logits, Sampling(temperature, 5, 0.9)) == logits.argmax()


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(on_gpu, bad):
    logits = torch.randn(3000)
    logits[2500] = bad
    for sampling in (GREEDY, Sampling(1.0, 5, 0.5)):
        with pytest.raises(vkcore.VkcoreError, match="NaN or infinity"):
            on_gpu(logits, sampling)
    assert on_gpu(torch.arange(3000.0), GREEDY) == 2999


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, math.nan]),
        ("top_k", [-1]),
        ("top_p", [0, 1.1]),
        ("seed", [-1]),
        ("min_p", [-0.1, 1.1, math.nan, "0.1"]),
        ("repetition_penalty", [0, -1, math.inf]),
        ("frequency_penalty", [math.nan, -math.inf]),
        ("presence_penalty", [None, 1e30]),
        ("logit_bias", [[(1, 2)], {"1": 2}, {-1: 2}, {1.5: 2}, {1: math.nan}, {1: "2"}]),
    ],
)
def test_senseless_settings_are_refused(name, values):
    for value in values:
        with pytest.raises(vkcore.VkcoreError, match="must be"):
            Sampling(**{name: value})


def test_settings_with_a_bias_are_still_a_value():
    bias = {3: 1}
    sampling = Sampling(min_p=0.5, logit_bias=bias)
    bias[4] = 2
    assert len({sampling, Sampling(min_p=0.5, logit_bias={3: 1.0}), Sampling(min_p=0.5)}) == 2
    assert repr(sampling) == "Sampling(temperature=0.0, top_k=0, top_p=1.0, seed=0, min_p=0.5, logit_bias={3: 1.0})"
