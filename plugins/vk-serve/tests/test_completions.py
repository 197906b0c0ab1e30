"""`/v1/completions`, and the parameters that it shares with chat. Transformers is the reference."""

import json

import jsonschema
import pytest
import torch

PROMPT = "Once upon a time"


@pytest.fixture(scope="module")
def greedy(model, tokenizer):
    """The text of a greedy reply. `adjust` takes the logits and the reply so far."""

    def run(prompt=PROMPT, count=16, adjust=lambda logits, reply: logits):
        given, reply = tokenizer.encode(prompt), []
        for _ in range(count):
            reply.append(int(adjust(model(torch.tensor([given + reply])).logits[0, -1], reply).argmax()))
        return tokenizer.decode(reply)

    return run


def text_of(server, **options):
    return server.complete(PROMPT, extra_body=options).choices[0].text


def test_a_reply(server, greedy):
    reply = server.complete(PROMPT, temperature=0)
    assert (reply.object, reply.model) == ("text_completion", "owner/tiny")
    assert [(each.index, each.text, each.finish_reason) for each in reply.choices] == [(0, greedy(), "length")]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (16, 16, 32)


def test_a_stream(server, greedy):
    *chunks, last = server.complete(PROMPT, temperature=0, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == greedy()
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.total_tokens) == ([], 32)


def test_a_stream_on_the_wire_with_no_model_named(server):
    reply = server.http.post("/v1/completions", json={"prompt": "a", "stream": True})
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith("}\n\ndata: [DONE]\n\n") and "usage" not in reply.text


@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_and_choices(server, greedy, tokenizer, as_ids):
    texts = ["Größe 🙂", PROMPT]
    prompts = [tokenizer.encode(text) if as_ids else text for text in texts]
    reply = server.complete(prompts, temperature=0, n=2)
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(map(greedy, sorted(texts * 2))))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (12 + 16, 64)
    assert server.complete(prompts[0], temperature=0).choices[0].text == greedy(texts[0])


def test_seeds(server):
    def texts(**options):
        return [each.text for each in server.complete(n=3, **options).choices]

    first, streamed = texts(seed=-5), ["", "", ""]
    for chunk in server.complete(n=3, seed=-5, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert first == streamed and len({*first, *texts(seed=9), *texts(), *texts()}) == 12


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"top_p": 0}, {"min_p": 1}])
def test_filters(server, greedy, narrow):
    assert text_of(server, seed=1, **narrow) == greedy() != text_of(server, seed=1)


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"])
def test_adjusted_logits(server, greedy, tokenizer, name):
    def adjust(logits, reply):
        counts = torch.bincount(torch.tensor(reply, dtype=torch.long), minlength=len(logits))
        if name == "repetition_penalty":
            counts[tokenizer.encode(PROMPT)] += 1
            return torch.where(counts == 0, logits, torch.where(logits > 0, logits / 2, logits * 2))
        bias = -2.5 * (torch.arange(len(logits)) == 40)
        return logits - {"frequency_penalty": 2 * counts, "presence_penalty": 2 * (counts > 0)}.get(name, bias)

    value = {"40": 2.5} if name == "logit_bias" else 2
    assert text_of(server, temperature=0, max_tokens=40, **{name: value}) == greedy(PROMPT, 40, adjust)
    assert greedy(PROMPT, 40, adjust) != greedy(PROMPT, 40)


def test_logprobs(server, model, tokenizer):
    choice = server.complete(PROMPT, temperature=0, max_tokens=4, logprobs=3).choices[0]
    expected = model(torch.tensor([tokenizer.encode(PROMPT + choice.text)])).logits[0, -5:-1].log_softmax(-1).topk(3)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), [16, 17, 18, 19])
    assert choice.logprobs.token_logprobs == pytest.approx(expected.values[:, 0].tolist(), abs=1e-3)
    for top, values, tokens in zip(choice.logprobs.top_logprobs, *(each.tolist() for each in expected), strict=True):
        assert top == pytest.approx({tokenizer.decode([t]): v for t, v in zip(tokens, values, strict=True)}, abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "text"), [(None, "One two three, four é five"), ("three", "One two "), (["x", "e, four"], "One two thre")]
)
def test_where_a_reply_stops(server, reciting, stream, stop, text):
    reply = server.complete(stop=stop, stream=stream, **reciting("words"))
    choices = [each.choices[0] for each in (reply if stream else [reply])]
    assert ("".join(each.text for each in choices), choices[-1].finish_reason) == (text, "stop")


def test_ignore_eos(server, reciting):
    reply = server.complete(extra_body={"ignore_eos": True}, **reciting("words"))
    assert reply.usage.completion_tokens == 40 and reply.choices[0].text.count("One") == 6


def test_the_least_and_the_most_tokens(server):
    assert server.complete(max_tokens=0).usage.completion_tokens == 0
    reply = server.complete([5] * 2040, max_tokens=10**30, temperature=0)
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 9)


def test_a_shared_beginning_is_counted(server):
    replies = [server.complete("A long, shared beginning. " * 4 + end, max_tokens=1) for end in "ab"]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 96]


def test_a_schema(server):
    schema = {"type": "array", "items": {"enum": ["é", 7, None]}, "minItems": 2, "maxItems": 4}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}}
    for choice in server.complete(n=4, max_tokens=99, seed=0, extra_body=wanted).choices:
        jsonschema.validate(json.loads(choice.text), schema)


def test_models_health_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == ["owner/tiny"]
    assert server.client.models.retrieve("owner/tiny").max_model_len == 2048
    assert server.http.get("/health").json() == {"status": "ok"}
    names = ("prompt_tokens_total", "generated_tokens_total", "requests_total", "first_token_seconds_count")
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    list(server.complete("abc", max_tokens=5, temperature=0, stream=True))
    assert [server.metric(name) - count for name, count in zip(names, before, strict=True)] == [3, 5, 1, 1]
