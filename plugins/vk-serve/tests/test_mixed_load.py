"""Many kinds of request at once, in a cache that is too small for them. A fifth are abandoned or malformed."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

MALFORMED = [b"{", b'{"prompt": [99999]}', b'{"prompt": "a", "n": 0}', b'{"prompt": "a", "echo": true}']
TOOL = {"type": "function", "function": {"name": "weather"}}


def ask(server, reciting, known, number):
    """Checks the reply, and returns the kind of request."""
    rng = random.Random(number)
    kind = ["abandoned", "malformed", *["greedy", "sampled"] * 2, "chat", "chat", "schema", "call"][number % 10]
    text = rng.choice(["", "A beginning that many share, over a page long. "]) + str(rng.random()) * rng.randint(1, 4)
    if kind == "abandoned":
        body = {"prompt": text, "max_tokens": -1, "ignore_eos": True, "stream": rng.random() < 0.7, "n": 2}
        with server.send(body) as connection:
            if body["stream"] and rng.random() < 0.7:
                assert b" 200 " in connection.recv(100)
    elif kind == "malformed":
        assert server.http.post("/v1/completions", content=rng.choice(MALFORMED)).status_code == 400
    elif kind == "greedy":
        prompt = rng.choice(list(known))
        assert server.complete(prompt, temperature=0).choices[0].text == known[prompt]
    elif kind == "sampled":
        n, count = (8, 140) if number % 100 == 3 else (2, rng.randint(1, 40))  # the first outgrows the cache
        options = {"logprobs": rng.choice([None, 2]), "presence_penalty": rng.random(), "top_p": 0.9, "n": n}
        reply = server.complete(text, max_tokens=count, extra_body={"ignore_eos": True}, **options)
        assert reply.usage.completion_tokens == n * count
    elif kind == "chat":
        chunks = server.chat(text, stream=True, stop="ee, f", **reciting("words"))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "One two thr"
    elif kind == "schema":
        wanted = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [number, text[-5:]]}}}
        reply = server.chat(text, response_format=wanted, reasoning_effort="none")
        assert json.loads(reply.choices[0].message.content) in (number, text[-5:])
    else:
        assert len(server.chat(text, tools=[TOOL], **reciting("qwen3")).choices[0].message.tool_calls) == 2
    return kind


@pytest.mark.parametrize("count", [50, pytest.param(2000, marks=pytest.mark.slow)])
def test_mixed_requests(start, reciting, count):
    server = start("--parallel", 16, "--context", 1024, "--cache-tokens", 1024)
    prompts = [f"Prompt {number}. " * number for number in range(1, 9)]
    known = {prompt: server.complete(prompt, temperature=0).choices[0].text for prompt in prompts}
    process, kinds, megabytes = psutil.Process(server.process.pid), Counter(), []
    files = process.num_fds()
    with ThreadPoolExecutor(24) as pool:
        for first in range(0, count, 200):
            numbers = range(first, min(first + 200, count))
            kinds.update(pool.map(lambda number: ask(server, reciting, known, number), numbers))
            server.wait_until_idle()
            megabytes.append(round(process.memory_info().rss / 2**20, 1))
    statuses = {sample.labels["status"]: int(sample.value) for sample in server.samples("requests_total")}
    preemptions = server.metric("preemptions_total")
    print(f"\n{dict(kinds)}\nstatuses: {statuses}, preemptions: {preemptions:.0f}\nMiB after each 200: {megabytes}")
    assert statuses.keys() == {"200", "400", "499"} and statuses["400"] == count // 10
    assert preemptions and megabytes[-1] - megabytes[len(megabytes) // 2] < 2
    assert server.complete([5] * 1020, temperature=0, max_tokens=4).usage.completion_tokens == 4  # takes every page
    server.client.close()
    server.http.close()
    server.wait_for(lambda: process.num_fds() <= files)
    assert server.stop() == 0 and server.log.splitlines()[-1].startswith("Serving")
