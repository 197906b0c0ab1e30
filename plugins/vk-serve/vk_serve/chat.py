"""`/v1/chat/completions`: the assistant's next turn, with its reasoning and tool calls."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from vk_llm import LLM
from vk_llm.grammar import Grammar
from vk_llm.requests import Output
from vk_llm.text import Codec

from vk_serve import conversation
from vk_serve.bodies import ChatBody, Function
from vk_serve.errors import ApiError
from vk_serve.formats import format_of
from vk_serve.formats.base import Format, Turn
from vk_serve.formats.reader import Reader
from vk_serve.formats.rules import Rules
from vk_serve.plans import Json, Plan, finish_reason, requests_of, scored
from vkcore import VkcoreError

_OPENING_TOKENS = 24  # enough to see how the template opened the assistant's turn


def plan(body: ChatBody, llm: LLM) -> Plan:
    codec, template = llm.codec, llm.codec.chat_template
    if not template:
        raise ApiError("The model has no chat template. Use /v1/completions, or serve an instruction-tuned model.")
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
    form, functions = format_of(template), _callable(body)
    if functions and not form.has_tools:
        raise ApiError("The model's chat template has no known form of tool call. Leave out tools.", param="tools")
    messages, tools = conversation.messages_of(body, template), conversation.tools_of(body) if functions else []
    messages, tools = form.adapted(messages, tools)
    options = conversation.options_of(body, template)
    prompt = codec.encode_chat(messages, context=llm.context, tools=tools or None, options=options)
    turn = Turn(
        opening=b"".join(map(codec.token_bytes, prompt[-_OPENING_TOKENS:])).decode(errors="replace"),
        functions=functions,
        must_call=body.tool_choice not in ("auto", "none"),
        may_call_several=body.parallel_tool_calls and isinstance(body.tool_choice, str),
        schema=body.response_format.wanted,
    )
    requests = requests_of(
        body,
        prompt,
        llm.vocabulary,
        _grammar(form, turn, llm),
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        keeps_special=[token for token, text in codec.added_tokens.items() if text in form.markers],
    )
    choices = [_Choice(index, codec, body.logprobs, form.reader(turn)) for index in range(body.n)]
    # OpenAI's client needs the choices to open in order, and counts twice any logprobs that an opening holds.
    opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    openings = [{"index": index} | opening for index in range(body.n)]
    return Plan(requests, choices, "chatcmpl", "chat.completion", "chat.completion.chunk", openings)


def _callable(body: ChatBody) -> dict[str, Function]:
    """The functions that `tool_choice` lets the model call, by name."""
    functions, choice = {tool.function.name: tool.function for tool in body.tools}, body.tool_choice
    if len(functions) < len(body.tools):
        raise ApiError("Two tools have the same name. Rename one.", param="tools")
    if not isinstance(choice, str):
        functions = {name: function for name, function in functions.items() if name == choice.function.name}
    if not functions and choice not in ("auto", "none"):
        raise ApiError("tool_choice asks for a tool that is not in tools. Add it.", param="tool_choice")
    return {} if choice == "none" else functions


def _grammar(form: Format, turn: Turn, llm: LLM) -> Grammar | None:
    if turn.schema is None and not turn.must_call and not any(each.strict for each in turn.functions.values()):
        return None
    try:
        return _compiled(form, turn, llm)
    except VkcoreError:
        # Only a strict function is promised arguments that fit its schema.
        loose = {name: Function(name=name) for name, function in turn.functions.items() if not function.strict}
        if not loose:
            raise
        return _compiled(form, replace(turn, functions={**turn.functions, **loose}), llm)


def _compiled(form: Format, turn: Turn, llm: LLM) -> Grammar:
    rules = Rules(llm.grammars)
    return rules.compile(form.reply_rule(turn, rules))


class _Choice:
    def __init__(self, index: int, codec: Codec, has_logprobs: bool, reader: Reader) -> None:
        self._index, self._codec, self._has_logprobs, self._reader = index, codec, has_logprobs, reader
        self._calls = 0

    def chunk(self, outputs: Sequence[Output]) -> Json | None:
        delta = self._delta(outputs)
        has_news = delta or self._has_logprobs or outputs[-1].finish
        return self._entry(outputs, delta=delta) if has_news else None

    def whole(self, outputs: Sequence[Output]) -> Json:
        delta = self._delta(outputs)
        for call in delta.get("tool_calls", ()):
            del call["index"]
        message = {"role": "assistant", "content": None if self._calls else "", "refusal": None} | delta
        return self._entry(outputs, message=message)

    def _delta(self, outputs: Sequence[Output]) -> Json:
        parts = self._reader.feed("".join([output.text for output in outputs]), is_last=bool(outputs[-1].finish))
        calls = [
            {"index": index, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            for index, call in enumerate(parts.calls, self._calls)
        ]
        self._calls += len(calls)
        delta = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        return {name: value for name, value in delta.items() if value}

    def _entry(self, outputs: Sequence[Output], **fields: Json) -> Json:
        reason, logprobs = finish_reason(outputs[-1]), None
        if self._has_logprobs:
            rows = [[_logprob(*pair) for pair in row] for row in scored(outputs, self._codec)]
            logprobs = {"content": [chosen | {"top_logprobs": top} for chosen, *top in rows], "refusal": None}
        reason = "tool_calls" if reason == "stop" and self._calls else reason
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}


def _logprob(spelled: bytes, logprob: float) -> Json:
    return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}
