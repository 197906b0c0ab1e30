"""Turns OpenAI's messages and tools into what chat templates expect, as Transformers documents it."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from vk_serve.bodies import ChatBody, Message, ToolCall
from vk_serve.errors import ApiError
from vk_serve.plans import Json


def messages_of(body: ChatBody, template: str) -> list[Json]:
    if "tool_call" not in template and any(message.tool_calls or message.role == "tool" for message in body.messages):
        raise ApiError("The model's chat template has no place for tool calls or their results.", param="messages")
    return [_message(message, template) for message in body.messages]


def tools_of(body: ChatBody) -> list[Json]:
    functions = [tool.function.model_dump(exclude={"strict"}, exclude_none=True) for tool in body.tools]
    return [{"type": "function", "function": function} for function in functions]


def options_of(body: ChatBody, template: str) -> Json:
    """The template's variables. Some templates have levels of reasoning, and some only a switch."""
    effort, options = body.reasoning_effort, dict[str, Any]()
    has_switch = "enable_thinking" in template
    if effort and has_switch:
        options["enable_thinking"] = effort != "none"
    if effort and "reasoning_effort" in template and not (has_switch and effort == "none"):
        options["reasoning_effort"] = effort
    elif effort not in (None, "medium") and not (effort == "none" and (has_switch or "<think>" not in template)):
        raise ApiError(f"This model has no reasoning_effort of {effort}. Leave it out.", param="reasoning_effort")
    return options | body.chat_template_kwargs


def one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """For templates that take a single call: makes a turn of each call, and puts its result right after it."""
    later: list[Json] = []  # calls of the latest turn that are yet to be written
    for at, message in enumerate(messages):
        if len(message.get("tool_calls", ())) > 1:
            later, opening = list(message["tool_calls"]), message
        elif message["role"] == "tool" and later:
            call = next((call for call in later if call["id"] == message.get("tool_call_id")), later[0])
            later.remove(call)
            yield from (opening | {"tool_calls": [call]}, message)
            opening = {"role": "assistant", "content": ""}
        else:
            yield message
        if later and [following["role"] for following in messages[at + 1 : at + 2]] != ["tool"]:
            raise ApiError("Each tool call must be followed by a message with its result.", param="messages")


def _message(message: Message, template: str) -> Json:
    content = message.content
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" and "developer" not in template else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        **{name: value for name, value in optional.items() if value},
    }


def _call(call: ToolCall) -> Json:
    arguments: Any = call.function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError("The arguments of a tool call must be a JSON object.", param="messages")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
