import json
import queue
import random
import threading
import time

import pytest
import torch
from vk_llm import LLM
from vk_llm.errors import ContextFull
from vk_llm.requests import Request
from vk_llm.sampling import Sampling

from vkcore import Model, VkcoreError


@pytest.fixture(scope="module")
def load(tmp_path_factory, llama, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    llama.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKCORE_CHECK", "0")
        patch.setenv("VKCORE_CACHE", str(tmp_path_factory.mktemp("compiled")))
        yield lambda **options: LLM(folder, **options)


@pytest.fixture(scope="module")
def llm(load):
    with load(parallel=4, cache_tokens=192) as llm:
        yield llm


def tokens_of(llm, request):
    return [output.token for output in llm.stream(request)]


def wait_until_idle(llm):
    deadline = time.monotonic() + 60
    while (stats := llm.stats()).running or stats.waiting or stats.free_pages < stats.pages:
        assert time.monotonic() < deadline, stats
        time.sleep(0.01)


def test_generate_and_chat(llm, tokenizer, eager_greedy):
    prompts = ["Hi", "Привет", "x" * 40, "Hi", "a longer prompt", "?"]
    expected = [tokenizer.decode(eager_greedy(tokenizer(prompt).input_ids, 9)[0]) for prompt in prompts]
    assert llm.generate(prompts, max_tokens=9) == expected and llm.generate("Hi", max_tokens=9) == expected[0]
    assert llm.generate([]) == [] and llm.generate("Hi", max_tokens=0) == ""
    messages = [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    answer = tokenizer.decode(eager_greedy(ids, 9)[0])
    assert list(llm.chat(messages, stream=True, max_tokens=9)) == list(answer)
    assert llm.chat([messages] * 2, max_tokens=9) == [answer] * 2
    assert llm.chat(messages, max_tokens=9, stop=answer[3:6]) == answer[: answer.index(answer[3:6])]


def test_replies_do_not_depend_on_arrivals_cancellations_or_a_lack_of_pages(llm, eager_greedy):
    rng, before, asked = random.Random(0), llm.stats(), []
    for _ in range(40):
        earlier = rng.choice(asked)[0] if asked and rng.random() < 0.5 else []
        prompt = (earlier + rng.choices(range(94), k=rng.randint(1, 40)))[:62]
        outputs, count = queue.SimpleQueue(), rng.randint(1, 97 - len(prompt))
        job = llm.submit(Request(prompt, count, logprobs=0), outputs.put)
        asked.append((prompt, count, outputs, job, rng.random() < 0.25))
        arrival = llm.stats().steps + rng.randrange(4)  # in steps, so that a fast GPU is as crowded as a slow one
        while (stats := llm.stats()).steps < arrival and stats.running:
            time.sleep(0)
    for prompt, count, outputs, job, is_cancelled in asked:
        got = [outputs.get(timeout=120) for _ in range(rng.randrange(count) if is_cancelled else count)]
        job.cancel()
        if got:
            tokens, logits = eager_greedy(prompt, len(got))
            assert [output.token for output in got] == tokens
            assert got[-1].logprobs.chosen == pytest.approx(float(logits.log_softmax(0).max()), abs=1e-3)
            assert got[-1].finish == (None if is_cancelled else "length")
    wait_until_idle(llm)
    after = llm.stats()
    assert after.preemptions > before.preemptions and after.cached_tokens > before.cached_tokens


def test_each_request_keeps_its_settings_in_a_crowd_and_through_preemption(llm):
    settings = [
        {"temperature": 1.0, "seed": 1},
        {"temperature": 2.0, "seed": 2, "top_p": 0.8, "frequency_penalty": 1.5},
        {"repetition_penalty": 3.0},
        {"presence_penalty": 9.0, "logit_bias": {5: 4.0}},
        {"temperature": 1.0, "seed": 1, "min_p": 0.2},
    ]
    requests = [Request([7, 8, 9] * 3, 80, Sampling(**one), ignore_eos=True) for one in settings]
    alone, before = [tokens_of(llm, request) for request in requests], llm.stats().preemptions
    outputs = [queue.SimpleQueue() for _ in requests]
    for request, own in zip(requests, outputs, strict=True):
        llm.submit(request, own.put)
    assert [[own.get(timeout=120).token for _ in range(80)] for own in outputs] == alone
    assert len(set(map(tuple, alone))) == len(alone) and llm.stats().preemptions > before


def test_a_repetition_penalty_counts_a_prompt_that_was_not_computed_again(llm, llama):
    prompt, sampling = list(range(20, 60)), Sampling(repetition_penalty=1.8)
    reference = type(llama)(llama.config).float().eval()
    reference.load_state_dict(llama.state_dict())
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False, repetition_penalty=1.8)
    first, again = (list(llm.stream(Request(prompt, 20, sampling))) for _ in range(2))
    assert [output.token for output in first] == [output.token for output in again] == expected[0, 40:].tolist()
    assert again[0].cached == 32


def test_a_schema_binds_only_its_own_request(llm):
    schema = {
        "type": "object",
        "properties": {"n": {"enum": [1, 22]}},
        "required": ["n"],
        "additionalProperties": False,
    }
    plain, outputs = Request([1, 2, 3], 60), queue.SimpleQueue()
    llm.submit(plain, outputs.put)
    texts = llm.generate(["a", "b"], json_schema=schema, temperature=1.0, max_tokens=90)
    assert all(json.loads(text) in ({"n": 1}, {"n": 22}) for text in texts)
    assert [outputs.get(timeout=120).token for _ in range(60)] == tokens_of(llm, plain)


def test_a_full_context(llm):
    assert len(llm.generate("x" * 90)) == 6
    with pytest.raises(ContextFull, match="96 tokens is full"):
        list(llm.generate("x" * 90, stream=True))
    with pytest.raises(ContextFull, match="97 tokens"):
        llm.submit(Request([1] * 97), print)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(3), "string or a list"),
        (lambda llm: llm.generate("a", max_new_tokens=3), "no option max_new_tokens"),
        (lambda llm: llm.generate("a", max_tokens=-1), "max_tokens"),
        (lambda llm: llm.generate("a", stop=[1]), "stop must"),
        (lambda llm: llm.generate(["a"], stream=True), "Only one"),
        (lambda llm: llm.generate("a", logit_bias={258: 1.0}), "token 258"),
        (lambda llm: llm.chat("Hi"), "messages must"),
        (lambda llm: llm.submit(Request([1, -1]), print), "token -1"),
        (lambda llm: llm.submit(Request([1.5]), print), "token ids"),
        (lambda llm: llm.submit(Request([1], logprobs=21), print), "0 to 20"),
    ],
)
def test_mistakes_are_refused_and_the_engine_goes_on(llm, call, message):
    with pytest.raises(VkcoreError, match=message):
        call(llm)
    assert len(llm.generate("a", max_tokens=2)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"quantize": "int3"}, "int4, int8"), ({"parallel": 0}, "1 to 256"), ({"cache_tokens": 95}, "context of 96")],
)
def test_bad_options(load, options, message):
    with pytest.raises(VkcoreError, match=message):
        load(**options)


def test_a_listener_that_fails_ends_only_its_own_reply(llm):
    heard = []
    llm.submit(Request([1]), lambda output: heard.append(output) or 1 / 0)
    assert len(llm.generate("a", max_tokens=5)) == 5
    wait_until_idle(llm)
    assert len(heard) == 1


def test_a_failed_device_ends_every_reply(load, monkeypatch):
    def lose(*_):
        raise VkcoreError("The device was lost")

    with load() as llm:
        monkeypatch.setattr(Model, "submit", lose)
        for _ in range(2):
            with pytest.raises(VkcoreError, match="engine has stopped: The device was lost"):
                llm.generate(["a", "b"])
        assert llm.failure


def test_closing_or_dropping_it_ends_the_thread(load):
    before = set(threading.enumerate())
    with load() as llm:
        load()
        threads = {thread for thread in set(threading.enumerate()) - before if thread.name == "vk-llm engine"}
    with pytest.raises(VkcoreError, match="closed"):
        llm.generate("a")
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
