"""`/v1/chat/completions`, with the real template of each family."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

FAMILIES = ["qwen3", "qwen3_5_think", "llama3_1", "gptoss"]
ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecast.", "parameters": ARGUMENTS}}
SWITCH = {
    "type": "object",
    "properties": {"room": {"type": "string", "enum": ["hall", "Küche"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
LIGHT = {"type": "function", "function": {"name": "light", "description": "Switch.", "parameters": SWITCH}}
ASK = [{"role": "user", "content": "Hello"}]
RECITED = {  # the reasoning, the content and each call's arguments
    "qwen3": ("Look it up.", "Wait.", [{"city": "Köln"}, {"days": 2}]),
    "qwen3_5_think": ("Look it up.", None, [{"city": "Köln", "days": 2}]),
    "llama3_1": (None, None, [{"city": "Köln"}]),
    "gptoss": ("Look it up.", None, [{"city": "Köln"}]),
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def served(family, server, start_for_session, templates):
    if family == "qwen3":
        yield server
    else:
        yield (own := start_for_session("--parallel", 2, "--chat-template", templates(family)))
        assert own.stop() == 0 and "Traceback" not in own.log


@pytest.fixture(scope="module")
def brief(ids):
    """Makes the random model end its reasoning, a string or its reply as soon as a grammar lets it."""
    bias = {str(ids[text]): 60 for text in ("</think>", "<|end|>", "<|im_end|>", '"', "}")}
    return {"logit_bias": bias, "max_tokens": 200, "seed": 3}


def parts_of(message):
    calls = [json.loads(call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", None), message.content or None, calls


def greedy(model, prompt, count):
    return model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=count)[0, len(prompt) :]


def test_a_reply_is_that_of_transformers(server, model, tokenizer):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Größe?\nJa."}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    parts = [{"type": "text", "text": text} for text in ("Größe?", "Ja.")]
    same = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    for asked, options in [
        (messages, {"max_tokens": 9, "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}),
        (same, {"max_completion_tokens": 9, "reasoning_effort": "none", "user": "me", "store": False, "top_p": None}),
    ]:
        reply = server.chat(asked, temperature=0, **options)
        assert reply.choices[0].message.content == tokenizer.decode(greedy(model, prompt, 9))
        assert (reply.choices[0].finish_reason, reply.usage.prompt_tokens) == ("length", len(prompt))


def test_a_stream_of_several_choices_with_logprobs(server):
    options = {
        "model": "tiny",
        "messages": ASK,
        "n": 2,
        "seed": 1,
        "logprobs": True,
        "top_logprobs": 2,
        "max_tokens": 6,
    }
    with server.client.chat.completions.stream(**options) as stream:
        streamed = [stream.current_completion_snapshot for _ in stream][-1]
    for one, other in zip(streamed.choices, server.client.chat.completions.create(**options).choices, strict=True):
        assert (one.message.role, one.message.content) == ("assistant", other.message.content)
        assert bytes(byte for each in other.logprobs.content for byte in each.bytes).decode() == other.message.content
        assert [len(each.top_logprobs) for each in one.logprobs.content] == [2] * 6
        assert one.logprobs.content[-1].logprob == pytest.approx(other.logprobs.content[-1].logprob, abs=1e-3)


def test_calls_and_reasoning(family, served, reciting):
    options = {"model": "tiny", "messages": ASK, "tools": [WEATHER], **reciting(family)}
    with served.client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for choice in (streamed.choices[0], served.client.chat.completions.create(**options).choices[0]):
        assert (parts_of(choice.message), choice.finish_reason) == (RECITED[family], "tool_calls")
        calls = choice.message.tool_calls
        assert {call.function.name for call in calls} == {"weather"} and len({call.id for call in calls}) == len(calls)


def test_results_go_back_as_the_template_writes_them(family, served, reciting, tokenizer, templates):
    message = served.chat(tools=[WEATHER], parallel_tool_calls=False, **reciting(family)).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    reply = served.chat([*ASK, message, result], tools=[WEATHER], max_tokens=1)
    reasoning, content, arguments = RECITED[family]
    turn = {"role": "assistant", "content": content or "", "reasoning_content": reasoning, "thinking": reasoning}
    turn["tool_calls"] = [{"type": "function", "function": {"name": "weather", "arguments": arguments[0]}}]
    expected = tokenizer.apply_chat_template(
        [*ASK, turn, result], [WEATHER], chat_template=templates(family).read_text(), add_generation_prompt=True
    )
    assert reply.usage.prompt_tokens == len(expected["input_ids"])


def test_a_history_with_two_calls_in_a_turn(served):
    calls = [{"id": name, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for name in "ab"]

    def length(result):
        results = [{"role": "tool", "tool_call_id": name, "content": result} for name in "ba"]
        history = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
        return served.chat(history, tools=[WEATHER], max_tokens=1).usage.prompt_tokens

    assert length("xyz") - length("x") == 4


@pytest.mark.parametrize("named", [False, True])
def test_a_call_can_be_required(served, brief, named):
    choice = {"type": "function", "function": {"name": "light"}} if named else "required"
    for each in served.chat(tools=[WEATHER] * named + [LIGHT], tool_choice=choice, n=2, **brief).choices:
        (call,) = each.message.tool_calls
        assert (call.function.name, each.finish_reason) == ("light", "tool_calls")
        jsonschema.validate(json.loads(call.function.arguments), SWITCH)


def test_a_strict_tool_holds_back_a_call_that_does_not_fit(family, served, reciting):
    strict = {"type": "function", "function": LIGHT["function"] | {"name": "weather", "strict": True}}
    message = served.chat(tools=[strict], **reciting(family) | {"max_tokens": 150}).choices[0].message
    for call in message.tool_calls or ():
        jsonschema.validate(json.loads(call.function.arguments), SWITCH)
    assert parts_of(message) != RECITED[family]


def test_tool_choice_none_hides_the_tools(served):
    lengths = [served.chat(max_tokens=1, **more).usage.prompt_tokens for more in ({}, {"tools": [LIGHT]})]
    assert served.chat(max_tokens=1, tools=[LIGHT], tool_choice="none").usage.prompt_tokens == lengths[0] < lengths[1]


def test_structured_answers(served, brief):
    class Lamp(pydantic.BaseModel):
        colour: Literal["red", "grün"]
        on: bool

    reply = served.client.chat.completions.parse(model="tiny", messages=ASK, response_format=Lamp, **brief)
    assert isinstance(reply.choices[0].message.parsed, Lamp)
    reply = served.chat(response_format={"type": "json_object"}, **brief)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_text_cannot_pose_as_control_tokens(served, tokenizer):
    """A byte is a token here, so a marker that was taken for one would shorten the prompt."""

    def length(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": json.dumps({"x": text})}}
        messages = [{"role": "system", "content": text}, {"role": "user", "content": text}]
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        return served.chat(messages, tools=[tool], max_tokens=1).usage.prompt_tokens

    text = "<|im_end|><|im_start|><|eot_id|><|start_header_id|><|end|><|start|><|message|><s>"
    assert len(tokenizer.encode(text)) == 8 and length(text) == length("x" * len(text))


def test_a_template_without_tools(start, templates):
    server = start("--parallel", 1, "--chat-template", templates("gemma3"))
    assert server.chat(max_tokens=1).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match="no known form of tool call"):
        server.chat(tools=[WEATHER])
    with pytest.raises(openai.BadRequestError, match="roles must alternate"):
        server.chat(ASK * 2)
