import itertools
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from vk_llm.batch_sampler import BatchSampler
from vk_llm.sampling import GREEDY, Sampling, decode
from vk_llm.slot_sampling import IGNORED, MASKS, SETTINGS_WORDS, read_logprobs, settings_row, slot_contents
from vk_llm.torch_op import _gumbel, sample

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.testing import module_of


@dataclass
class Request:
    logits: torch.Tensor
    sampling: Sampling = GREEDY
    position: int = 7
    prompt: tuple = ()
    reply: tuple = ()
    allowed: np.ndarray | None = None
    logprobs: int | None = None

    def settings(self, slot):
        row = settings_row(self.sampling, slot, logprobs=self.logprobs, is_masked=self.allowed is not None)
        row[0] = self.position
        return row

    def contents(self):
        contents = slot_contents(self.sampling, len(self.logits), self.prompt, self.reply)
        if self.allowed is not None:
            bits = np.pad(self.allowed, (0, -len(self.allowed) % 32), constant_values=True)
            contents[MASKS] = np.packbits(bits, bitorder="little").view(np.int32)
        return contents

    def scores(self):
        """The logits after Transformers' processors and OpenAI's formula."""
        s, scores = self.sampling, self.logits.float()[None].clone()
        for token, amount in s.logit_bias.items():
            scores[0, token] += amount
        text = torch.tensor([[*self.prompt, *self.reply]], dtype=torch.int64)
        scores = transformers.RepetitionPenaltyLogitsProcessor(float(s.repetition_penalty))(text, scores)
        for token, times in Counter(self.reply).items():
            scores[0, token] -= times * s.frequency_penalty + s.presence_penalty
        if self.allowed is not None:
            scores[0, ~self.allowed] = -torch.inf
        if s.temperature:
            scores = transformers.TemperatureLogitsWarper(float(s.temperature))(text, scores.double())
            scores = transformers.TopKLogitsWarper(s.top_k or len(self.logits))(text, scores)
            nucleus = transformers.TopPLogitsWarper(s.top_p)(text, scores)
            # Transformers cuts through equal logits wherever its sort left them. Here they stay together.
            scores = scores.masked_fill(scores < nucleus[nucleus.isfinite()].min(), -torch.inf)
            scores = transformers.MinPLogitsWarper(s.min_p)(text, scores)
        return scores[0]

    def token(self):
        noise = _gumbel(len(self.logits), decode(self.sampling.encode(self.position))[3])
        return int((self.scores() + torch.from_numpy(noise) * bool(self.sampling.temperature)).argmax())


class Step(torch.nn.Module):
    """As in an engine, the settings are a part of a wider input."""

    def __init__(self, vocabulary):
        super().__init__()
        self.sampler = BatchSampler(vocabulary, 3)

    def forward(self, logits, control):
        return self.sampler(logits, control[:, 1 : 1 + SETTINGS_WORDS])


@cache
def compiled(vocabulary, dtype=torch.float32, plugins=("vk-aten", "vk-llm")):
    batch, slots = torch.export.Dim("batch", min=1, max=256), torch.export.Dim("slots", min=1, max=256)
    step = Step(vocabulary)
    return vkcore.compile(
        step,
        (torch.zeros(2, vocabulary, dtype=dtype), torch.zeros(2, SETTINGS_WORDS + 3, dtype=torch.int64)),
        dynamic_shapes=({0: batch}, {0: batch}),
        dynamic_buffers={name: {0: slots} for name, _ in step.named_buffers()},
        plugins=plugins,
        fallback="vk-llm" not in plugins,
    )


class Sampler:
    def __init__(self, model):
        self.model = model

    def start(self, requests, slots=None):
        """Fills the slots, by default in the opposite order to the rows, and returns the step's arguments."""
        slots = slots or range(len(requests))[::-1]
        for request, slot in zip(requests, slots, strict=True):
            for name, row in request.contents().items():
                self.model.write_buffer(f"sampler.{name}", row, row=slot)
        return arguments(requests, slots)

    def run(self, requests, slots=None):
        return self.model(*self.start(requests, slots)).numpy()

    def check(self, requests):
        results = self.run(requests)
        assert results[:, 0].tolist() == [request.token() for request in requests]
        for request, result in zip(requests, results, strict=True):
            if request.logprobs is not None:
                check_logprobs(request, result)
        return results

    def buffers(self):
        return {name: self.model.read_buffer(f"sampler.{name}").tolist() for name in BatchSampler(1, 1).state_dict()}


def arguments(requests, slots):
    control = np.stack([request.settings(slot) for request, slot in zip(requests, slots, strict=True)])
    control = np.pad(control, ((0, 0), (1, 2)), constant_values=-7)
    return torch.stack([request.logits for request in requests]), torch.from_numpy(control)


def check_logprobs(request, result):
    expected, found = request.logits.double().log_softmax(0), read_logprobs(result, request.logprobs)
    top = expected.sort(descending=True, stable=True).indices[: request.logprobs].tolist()
    assert [token for token, _ in found.top] == [token for token in top if expected[token].isfinite()]
    for token, logprob in [(result[0], found.chosen), *found.top]:
        assert logprob == pytest.approx(float(expected[token]), abs=2e-5)


@pytest.fixture
def load():
    with ExitStack() as stack:
        yield lambda program, slots=64: Sampler(stack.enter_context(vkcore.load(program, sizes={"slots": slots})))


@pytest.fixture(params=[("vk-aten", "vk-llm"), ()], ids=["shader", "pytorch"])
def either(request, load):
    """A sampler of 1,001 tokens, on the GPU or in PyTorch."""
    return load(compiled(1001, plugins=request.param))


def some_logits(random, count):
    """Flat, peaked, all negative, full of ties, or mostly impossible."""
    x = random.standard_normal(count, np.float32)
    peaked = 20 - random.uniform(1, 2.5) * np.log(random.permutation(count) + 1.0) + x / 4
    holed = np.where((random.random(count) < 0.01) | (x == x.max()), x, -np.inf)
    return torch.tensor([x, peaked, x * 3 - 80, (x * 2).round(), holed][random.integers(5)], dtype=torch.float32)


def some_request(random, count):
    def pick(*options):
        return options[random.integers(len(options))]

    logits = some_logits(random, count)
    likely = logits.topk(min(count, 12)).indices.numpy()
    sampling = Sampling(
        pick(0, 0.3, 1.0, 1.0, 4.0),
        pick(0, 0, 0, 1, 3, 40, 2000, 10**12),
        pick(1.0, 1.0, 0.951, 0.9003, 0.4001, 1e-12),
        int(random.integers(2**64, dtype=np.uint64)),
        min_p=pick(0, 0, 0, 0.02, 0.5, 1),
        repetition_penalty=pick(1, 1, 1.5, 0.8),
        frequency_penalty=pick(0, 0, 0.75, -0.5),
        presence_penalty=pick(0, 0, 1.25),
        logit_bias=pick({}, {}, {likely[0]: -100, count - 1: 3.5, likely[-1]: 2}),
    )
    allowed = pick(None, None, random.random(count) < pick(0.002, 0.5))
    if allowed is not None:
        allowed[random.choice(logits.isfinite().nonzero()[:, 0])] = True
    prompt, reply = (tuple(random.choice(likely, pick(0, 9)).tolist()) for _ in range(2))
    return Request(logits, sampling, int(random.integers(2**40)), prompt, reply, allowed, pick(None, None, 0, 3, 20))


@pytest.mark.parametrize(
    ("count", "dtype", "rows"),
    [
        (1, torch.float32, 8),
        (7, torch.float32, 64),
        (9216, torch.float32, 64),
        (9216, torch.float16, 32),
        (5003, torch.float16, 32),
        (150_001, torch.float32, 24),
    ],
)
def test_mixed_settings_match_transformers(load, count, dtype, rows):
    random = np.random.default_rng(count)
    requests = [some_request(random, count) for _ in range(rows)]
    load(compiled(count, dtype), rows).check([replace(item, logits=item.logits.to(dtype)) for item in requests])


def test_both_ops_match_transformers(either):
    random = np.random.default_rng(0)
    for _ in range(3):  # later requests find what the earlier left in their slots
        either.check([some_request(random, 1001) for _ in range(64)])


def test_the_largest_vocabulary(load):
    logits = torch.randn(1 << 20, generator=torch.Generator().manual_seed(0))
    request = Request(logits, Sampling(1.0, 300_000, 0.02, 3, presence_penalty=1), reply=(5,), logprobs=20)
    assert request.token() != replace(request, sampling=Sampling(1.0, seed=3)).token()
    load(compiled(1 << 20), 1).check([request])


@pytest.mark.parametrize("spread", [0.5, 3.0])
def test_each_filter_cuts_exactly_at_its_place(load, spread):
    """The settings put the cutoff just below the token that would win without a filter, and then just above it."""
    requests, winners = [], []
    logits = torch.randn(20_000, generator=torch.Generator().manual_seed(1)) * spread
    ranked = logits.double().sort(descending=True).values
    for seed in range(6):
        plain = Request(logits, Sampling(1.0, seed=seed))
        rank = int((logits > logits[plain.token()]).sum())
        if rank < 2:
            continue
        for kept in (rank + 1, rank):
            filters = [{"top_k": kept}, {"min_p": float((ranked[kept - 1 : kept + 1].mean() - ranked[0]).exp())}]
            for top_k in (0, rank + 50):
                chances = ranked[: top_k or None].softmax(0)
                filters.append({"top_k": top_k, "top_p": float(chances[:kept].sum() - chances[kept - 1] / 2)})
            requests += [replace(plain, sampling=replace(plain.sampling, **fields)) for fields in filters]
            winners += [(plain.token(), kept > rank)] * len(filters)
    tokens = load(compiled(20_000)).check(requests)[:, 0]
    assert len(tokens) >= 24
    assert all((token == winner) == is_kept for token, (winner, is_kept) in zip(tokens, winners, strict=True))


def test_draws_follow_the_distribution(load):
    logits = torch.full((1001,), -torch.inf)
    logits[::100] = torch.tensor([0.5, 2.0, -1.0, 1.0, 0.25, 0.0, 1.5, -0.5, 1.25, -0.25, 0.75])
    sampler = load(compiled(1001), 256)
    for sampling in Sampling(0.9), Sampling(2.0, 7, 0.8), Sampling(1.0, top_p=0.9), Sampling(1.5, min_p=0.3):
        request, tokens = Request(logits, sampling), []
        for seed in range(8):
            rows = [replace(request, sampling=replace(sampling, seed=seed), position=at) for at in range(256)]
            tokens += sampler.run(rows)[:, 0].tolist()
        seen, expected = torch.tensor(tokens).bincount(minlength=1001), request.scores().softmax(0) * len(tokens)
        assert torch.equal(seen > 0, expected > 0)
        terms = ((seen - expected) ** 2 / expected)[expected > 0]
        assert torch.special.gammaincc(torch.tensor((len(terms) - 1) / 2), terms.sum() / 2) > 1e-3  # chi-square's p


def test_a_seed_gives_the_draws_of_the_op_for_one_sequence(load):
    logits = torch.randn(9216, generator=torch.Generator().manual_seed(0))
    cases = itertools.product([0, 5, 2**64 - 1], [0, 1, 2**33], [(0.7, 0, 1.0), (1.0, 50, 0.9), (1.3, 0, 0.6)])
    requests = [Request(logits, Sampling(*filters, seed), position) for seed, position, filters in cases]
    words = [torch.frombuffer(bytearray(item.sampling.encode(item.position)), dtype=torch.int64) for item in requests]
    with vkcore.load(vkcore.compile(module_of(lambda x, y: sample(x, y)), (logits, words[0]), fallback=False)) as one:
        expected = [int(one(logits, item)) for item in words]
    assert load(compiled(9216)).run(requests)[:, 0].tolist() == expected
    assert len(set(expected)) > 9


def test_a_row_does_not_depend_on_the_batch(load):
    random, sampler = np.random.default_rng(2), load(compiled(20_000), 256)
    requests = [replace(some_request(random, 20_000), logprobs=20) for _ in range(6)]
    padding = [Request(torch.full((20_000,), torch.nan), position=IGNORED)] * 250
    alone = np.concatenate([sampler.run([request]) for request in requests])
    assert np.array_equal(sampler.run(requests[::-1]), alone[::-1])
    assert np.array_equal(sampler.run(padding + requests)[250:], alone)


def test_kept_tokens_count_towards_later_penalties(either):
    logits = torch.linspace(0, 1, 1001) ** 300 * 5
    request = Request(logits, Sampling(repetition_penalty=1.1, frequency_penalty=0.5), prompt=(1000, 998))
    inputs = either.start([request], [5])
    for _ in range(12):
        token = int(either.model(*inputs)[0, 0])
        assert token == request.token() == either.model.read_buffer("sampler.tokens")[5]
        request.reply += (token,)
    assert 2 < len(set(request.reply)) < 12
    assert either.buffers()["counts"][5] == request.contents()["counts"].tolist()


@pytest.mark.parametrize("prompt", [(), (1000,)])
def test_a_count_stops_at_its_limit(either, prompt):
    request = Request(torch.zeros(1001), Sampling(frequency_penalty=-1), prompt=prompt, reply=(1000,) * 40_000)
    assert either.run([request])[0, 0] == 1000
    assert either.buffers()["counts"][0] == request.contents()["counts"].tolist()


def test_ignored_rows_and_stray_slots_change_nothing(either):
    request = Request(torch.randn(1001), Sampling(1.0, 5, presence_penalty=1), logprobs=2)
    either.run([request] * 64)
    before = either.buffers()
    slots = [64, -1, 2**31, 2**32, 2**32 + 1, -(2**63), 3, 0]
    logits, control = arguments([request] * 6 + [replace(request, position=IGNORED)] * 2, slots)
    control[-1, 2:] = 0
    assert either.model(-logits, control)[:, 0].tolist() == [-1] * 8
    assert either.buffers() == before


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0, 5, 0.5, presence_penalty=1, logit_bias={900: -5})])
def test_a_row_with_no_sound_token_fails_alone(either, sampling):
    good = Request(torch.arange(1001.0), sampling, logprobs=1)
    spoilt = [good.logits.index_fill(0, torch.tensor(900), x) for x in (torch.nan, -torch.nan, torch.inf)]
    bad = [replace(good, logits=logits) for logits in (*spoilt, torch.full((1001,), -torch.inf))]
    bad += [replace(bad[0], allowed=np.arange(1001) != 900), replace(good, allowed=np.zeros(1001, bool))]
    either.check([good] * 8)
    assert either.run([good, *bad, good])[:, 0].tolist() == [good.token(), *[-1] * 6, good.token()]
    buffers = either.buffers()
    assert buffers["tokens"][:8] == [good.token(), *[0] * 6, good.token()]
    assert not np.any(buffers["counts"][1:7])


def test_extreme_settings_and_logits(either):
    spread, level = torch.randn(1001, generator=torch.Generator().manual_seed(0)) * 50, torch.zeros(1001)
    requests = [Request(spread, Sampling(heat, 5, 0.9, min_p=0.1)) for heat in (1e-30, 1e-40, 1e-60)]
    requests += [Request(spread, Sampling(1e6, top_k, 1e-60)) for top_k in (0, 9)]
    requests += [Request(spread * 1e36, Sampling(1.0, top_p=0.9))]
    assert either.run(requests)[:, 0].tolist() == [spread.argmax()] * 6
    level[::2] = -0.0
    either.check([Request(level, Sampling(heat, 3, 0.5, min_p=1), logprobs=20) for heat in (0, 1)])


def test_it_is_one_dispatch_and_copies_no_buffer(load):
    sampler = load(compiled(1001))
    timings = profile(sampler.model, sampler.start([Request(torch.randn(1001))] * 3), {}, repeats=1)
    assert [item.shader for item in timings if item.op != "(transfer)"] == ["sample_batch"]
    assert len(timings) == 4  # with the copies of two inputs and the result


def test_the_host_refuses_what_does_not_fit():
    assert slot_contents(Sampling(1.0, 5, 0.5, min_p=0.1), 10, [1], [2]) == {}
    for sampling, prompt, reply, message in [
        (Sampling(logit_bias={10: 1}), [], [], "logit bias has the token 10"),
        (Sampling(logit_bias={10**30: 1}), [], [], "tokens are 0 to 9"),
        (Sampling(presence_penalty=1), [-1], [], "prompt has the token -1"),
        (Sampling(presence_penalty=1), [1], [11], "reply has the token 11"),
    ]:
        with pytest.raises(vkcore.VkcoreError, match=message):
            slot_contents(sampling, 10, prompt, reply)
    for logprobs in (-1, 21, 1.0):
        with pytest.raises(vkcore.VkcoreError, match="from 0 to 20"):
            settings_row(GREEDY, 0, logprobs=logprobs, is_masked=False)
