"""How each family of models writes its reasoning and its tool calls."""

import re

from vk_serve.formats.base import Format
from vk_serve.formats.harmony import Harmony
from vk_serve.formats.llama import Llama
from vk_serve.formats.qwen_xml import QwenXml
from vk_serve.formats.tagged import Hermes, Tagged


def format_of(template: str) -> Format:
    """A chat template shows the format, since it writes the assistant's earlier turns in it."""
    if "<|channel|>" in template and "<|message|>" in template:
        return Harmony()
    can_reason = "<think>" in template or "</think>" in template
    if "<tool_call>" in template and "<function=" in template:
        return QwenXml(can_reason)
    if "<tool_call>" in template and re.search(r'"arguments\\?": ', template):
        return Hermes(can_reason)
    if "<|start_header_id|>" in template and '"parameters": ' in template:
        return Llama(can_reason)
    return Tagged(can_reason)
