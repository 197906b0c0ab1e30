"""Bad requests get OpenAI's errors, and never a 500."""

import copy
import http.client
import json

import openai
import pytest
from vk_serve import limits

ASK = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}}


def called(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "x"}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("endpoint", "fields", "param", "words"),
    [
        ("complete", {"echo": True}, "echo", "not supported"),
        ("complete", {"suffix": "x"}, "suffix", "not supported"),
        ("complete", {"best_of": 2}, "best_of", "not supported"),
        ("complete", {"temprature": 0}, "temprature", "not supported"),
        ("complete", {"temperature": -1}, "temperature", "greater than"),
        ("complete", {"max_tokens": "9"}, "max_tokens", "integer"),
        ("complete", {"n": 129}, "n", "128"),
        ("complete", {"prompt": ["a", "b"], "n": 65}, "prompt", "128 choices"),
        ("complete", {"stop": ["a"] * 17}, "stop", "16"),
        ("complete", {"logit_bias": {"9999": 1}}, "logit_bias", "9999"),
        ("complete", {"prompt": ""}, "prompt", "empty"),
        ("complete", {"prompt": [1, 9999]}, "prompt", "token ids"),
        ("complete", {"prompt": [1] * 2049}, "prompt", "context holds 2048"),
        ("chat", {"messages": [{"role": "user", "content": "x " * 10**6}]}, "messages", "context holds 2048"),
        ("chat", {"messages": []}, "messages", "at least 1"),
        ("chat", {"messages": [{"role": "robot", "content": ""}]}, "messages.0.role", "assistant"),
        ("chat", {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages.0.content.0.type", "only text"),
        ("chat", {"messages": called("{oops")}, "messages", "JSON object"),
        ("chat", {"modalities": ["audio"]}, "modalities", "not supported"),
        ("chat", {"web_search_options": {}}, "web_search_options", "not supported"),
        ("chat", {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ("chat", {"reasoning_effort": "high"}, "reasoning_effort", "high"),
        ("chat", {"tool_choice": "required"}, "tool_choice", "not in tools"),
        ("chat", {"tools": [TOOL, TOOL]}, "tools", "same name"),
        ("chat", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type", "function"),
        ("chat", {"chat_template_kwargs": {"bos_token": "x"}}, None, "bos_token"),
        ("chat", schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
        ("chat", schema({"$ref": "other.json"}), None, "cannot be enforced"),
        ("chat", schema({"description": "x" * 2**16}), None, "at most 65536"),
    ],
)
def test_a_bad_parameter(server, endpoint, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        getattr(server, endpoint)(extra_body=fields, stream=stream)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert (caught.value.code == "context_length_exceeded") == ("context" in words)


def test_parameters_that_ask_for_nothing(server):
    assert server.complete(echo=False, best_of=1, suffix=None, user="me", max_tokens=1).usage.completion_tokens == 1


def test_what_is_not_there(server):
    with pytest.raises(openai.NotFoundError, match="owner/tiny") as caught:
        server.chat(extra_body={"model": "gpt-4"})
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="/v1/files"):
        server.client.files.list()
    assert server.http.get("/v1/completions").status_code == 405
    assert server.http.get("/v1/models/%ff%00").json()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 10**5],
    ids=lambda data: ascii(data[:30]),
)
def test_a_body_that_is_no_json_object(server, data):
    reply = server.http.post("/v1/completions", content=data)
    assert reply.status_code == 400 and "JSON" in reply.json()["error"]["message"]


def test_a_body_past_the_limit(server):
    data = json.dumps({"prompt": "a", "max_tokens": 1}).encode().ljust(limits.BODY_BYTES)
    assert server.http.post("/v1/completions", content=data).status_code == 200
    assert server.http.post("/v1/completions", content=iter([data, b" "])).status_code == 413
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
    connection.request("POST", "/v1/completions", headers={"Content-Length": str(10**12)})  # and no body follows
    assert connection.getresponse().status == 413
    connection.close()


def paths(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        yield from ([key], *([key, *rest] for rest in paths(item)))


def test_odd_values_in_every_place(server):
    function = {"name": "f", "description": "", "parameters": {"properties": {"a": {"enum": [1]}}}, "strict": True}
    chat = {"messages": called('{"a": 1}'), "tools": [{"function": function}], "tool_choice": TOOL, **schema({})}
    chat |= {"chat_template_kwargs": {"enable_thinking": True}}
    text = {"prompt": [[1]], "temperature": 1, "top_p": 1, "top_k": 1, "min_p": 0, "seed": 1, "repetition_penalty": 1}
    text |= {"logit_bias": {"1": 1}, "stop": ["a"], "logprobs": 1, "n": 1, "stream_options": {"include_usage": True}}
    statuses = set()
    for route, body in (("chat/completions", chat | {"max_tokens": 0}), ("completions", text | {"max_tokens": 1})):
        for *way, last in paths(body):
            for odd in (None, True, -1, 10**400, 1e-300, 1e300, "", '"\\ud800', '{"a": "\\ud800"}', [], [[]], {"": {}}):
                place = changed = copy.deepcopy(body)
                for key in way:
                    place = place[key]
                place[last] = odd
                reply = server.http.post(f"/v1/{route}", json=changed | {"max_tokens": body["max_tokens"]})
                assert reply.status_code in (200, 400), (way, last, odd, reply.text)
                statuses.add(reply.status_code)
    assert statuses == {200, 400}
