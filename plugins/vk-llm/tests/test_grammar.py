import json

import numpy as np
import pytest
from vk_llm.building import codec_of
from vk_llm.grammar import Grammars, json_rule

import vkcore

VOCABULARY = 300  # more than the tokenizer has


@pytest.fixture(scope="module")
def codec(tokenizer):
    return codec_of(tokenizer, [5])  # "&", an ordinary token, ends a reply too


@pytest.fixture(scope="module")
def grammars(codec):
    return Grammars(codec, VOCABULARY)


def allowed(grammar, vocabulary=VOCABULARY):
    mask = np.full(-(-vocabulary // 32), -1, np.int32)
    grammar.fill(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def after(grammar, codec, text):
    for token in codec.encode(text, add_special_tokens=False):
        assert token in allowed(grammar)
        grammar.accept(token)
    return grammar


def test_any_choice_of_allowed_tokens_fits_the_schema(codec, grammars):
    fields = {"n": {"type": "integer", "minimum": 3, "maximum": 40}, "s": {"$ref": "#/$defs/short"}}
    schema = {"type": "object", "properties": fields, "required": ["n", "s"], "additionalProperties": False}
    start = grammars.json(schema | {"$defs": {"short": {"type": "string", "maxLength": 4}}})
    for seed in range(20):
        grammar, tokens, rng = start.copy(), [], np.random.default_rng(seed)
        while (choices := allowed(grammar)) != codec.stop_ids:
            assert max(choices) < 256 and 5 not in choices
            tokens.append(int(rng.choice(choices)))
            grammar.accept(tokens[-1])
        value = json.loads("".join(codec.stream(tokens)))
        assert list(value) == ["n", "s"] and 3 <= value["n"] <= 40 and len(value["s"]) <= 4


def test_it_may_stop_exactly_when_the_text_is_complete(codec, grammars):
    assert 257 not in allowed(grammars.json({"type": "integer"}))
    assert {5, 257} < set(allowed(after(grammars.json({"type": "integer"}), codec, "1")))
    assert allowed(after(grammars.json(None), codec, '{"a": [1,2]}')) == [5, 257]
    for token in (257, *codec.encode("[", add_special_tokens=False)):
        with pytest.raises(vkcore.VkcoreError, match="its schema"):
            grammars.json(None).accept(token)


def test_fewer_logits_than_tokens(codec):
    grammar = Grammars(codec, 70).json({"type": "string"})
    assert allowed(grammar, 70) == [1]  # the quote
    grammar.accept(1)
    assert max(allowed(grammar, 70)) == 69


def test_a_literal_holds_special_tokens(codec, grammars):
    grammar = grammars.lark(f"start: {grammars.literal('é<s>')} {json_rule({'const': 1})}")
    assert allowed(after(grammar, codec, "é<s>1")) == [5, 257]


CHAIN = [{"properties": {"a": {"$ref": f"#/d/{at + 1}"}}} for at in range(1200)]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "word"}, "Invalid type"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ({"const": "a" * 70_000}, "at most 65536"),
        ({"const": float("nan")}, "not JSON"),
        ({"$ref": "#/d/0", "d": [*CHAIN, {}]}, "nested too deeply"),
        ([], "must be an object"),
    ],
)
def test_schemas_that_cannot_be_enforced_are_refused(grammars, schema, cause):
    with pytest.raises(vkcore.VkcoreError, match=cause):
        grammars.json(schema)
