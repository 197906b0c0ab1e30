"""Calls as Qwen3-Coder and Qwen 3.5 write them: `<function=NAME><parameter=KEY>VALUE</parameter></function>`.

A string stands there without quotes, so only the function's schema tells "1" from 1.
"""

import json
import re
from typing import Any

from vk_serve.bodies import Function, Schema
from vk_serve.formats.base import Turn, arguments_schema
from vk_serve.formats.reader import Call, call_of, value_of
from vk_serve.formats.rules import Rules
from vk_serve.formats.tagged import TaggedCalls
from vkcore import VkcoreError

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_END = "\n</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # the templates write earlier calls so
_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
}
_MOST_ALTERNATIVES = 256
# Keywords that this form's grammar does not enforce: on the arguments as a whole, and on a string among them.
_OBJECT_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "minProperties", "maxProperties"}
_OBJECT_KEYWORDS |= {"patternProperties", "propertyNames", "dependentRequired", "dependentSchemas"}
_STRING_KEYWORDS = {"$ref", "allOf", "not", "if", "pattern", "format", "minLength", "maxLength"}


class QwenXml(TaggedCalls):
    def parse(self, body: str, turn: Turn) -> Call | None:
        if not (whole := _FUNCTION.fullmatch(body)):
            return None
        name, rest, at, arguments = whole[1], whole[2].strip(), 0, {}
        root = arguments_schema(turn.functions[name]) if name in turn.functions else {}
        while at < len(rest):
            if not (found := _PARAMETER.match(rest, at)):
                return None
            arguments[found[1]], at = (
                _typed(found[2], _alternatives(_properties(root).get(found[1]), root)),
                found.end(),
            )
        return call_of(name, arguments)

    def is_inside_value(self, body: str) -> bool:
        return body.rfind("<parameter=") > body.rfind("</parameter>")

    def body_rule(self, function: Function, rules: Rules) -> str:
        root = arguments_schema(function)
        _refuse_if_strict(function, root, _OBJECT_KEYWORDS)
        required = [name for name in _listed(root.get("required", [])) if isinstance(name, str)]
        properties, parts = _properties(root), [rules.literal(f"\n<function={function.name}>")]
        for name in dict.fromkeys([*properties, *required]):
            values = rules.either(
                _value_rule(each, function, rules) for each in _alternatives(properties.get(name), root)
            )
            opening = rules.literal(f"\n<parameter={name}>\n")
            parts.append(f"({opening} {values}){'' if name in required else '?'}")
        if function.parameters is None and not function.strict:
            parts.append(rf'("\n<parameter=" /[A-Za-z0-9_.-]+>\n/ {rules.text_until(_END)})*')
        return " ".join([*parts, rules.literal("\n</function>\n")])


def _value_rule(schema: Schema, function: Function, rules: Rules) -> str:
    if "enum" in schema or "const" in schema:
        values = [schema["const"]] if "const" in schema else _listed(schema["enum"])
        return rules.either(rules.literal((v if isinstance(v, str) else json.dumps(v)) + _END) for v in values)
    if schema.get("type", "string") == "string":
        _refuse_if_strict(function, schema, _STRING_KEYWORDS)
        return rules.text_until(_END)
    root = arguments_schema(function)
    definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
    return f"{rules.json(definitions | schema)} {rules.literal(_END)}"


def _refuse_if_strict(function: Function, schema: Schema, keywords: set[str]) -> None:
    if function.strict and (found := sorted(keywords & schema.keys())):
        raise VkcoreError(f"This model's form of tool call cannot enforce {found[0]} in {function.name}. Drop strict.")


def _typed(text: str, alternatives: list[Schema]) -> Any:
    """The text as a value of another type than string, if it spells one that the schema allows."""
    value = value_of(_PYTHON_WORDS.get(text.strip(), text), otherwise=text)
    for schema in alternatives:
        if "enum" in schema or "const" in schema:
            allowed = [schema["const"]] if "const" in schema else _listed(schema["enum"])
            if text not in allowed and value in allowed:
                return value
        elif "type" not in schema or str(schema["type"]) in _JSON_TYPES.get(type(value), ()):
            return value
    return text


def _alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The schemas, each of one type at most, of which a value must fit one."""
    found, pending = list[Schema](), [schema]
    for _ in range(_MOST_ALTERNATIVES):  # references may run in a circle
        if not pending:
            return found or [{}]
        schema = item if isinstance(item := pending.pop(0), dict) else {}
        key = next((key for key in ("anyOf", "oneOf", "type") if isinstance(schema.get(key), list)), None)
        if (target := _target(schema.get("$ref"), root)) is not None:
            pending.append(target | {name: value for name, value in schema.items() if name != "$ref"})
        elif key:
            rest = {name: value for name, value in schema.items() if name != key}
            pending += [rest | (each if isinstance(each, dict) else {"type": each}) for each in schema[key]]
        else:
            found.append(schema)
    return [{"$ref": "#"}]


def _target(reference: Any, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _properties(root: Schema) -> Schema:
    return root["properties"] if isinstance(root.get("properties"), dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
