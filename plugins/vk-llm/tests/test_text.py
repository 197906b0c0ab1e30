import dataclasses

import pytest
import tokenizers
from vk_llm.building import codec_of
from vk_llm.console import read_prompt
from vk_llm.text import Codec

import vkcore

TEXTS = ["Hello,  world.\n", "Привет, 世界 👩‍👩‍👧 naïve", "a </s> {{ b }} <&>", "\N{REPLACEMENT CHARACTER} kept"]


@pytest.fixture(scope="module")
def codec(tokenizer):
    return codec_of(tokenizer, [5, 257])


@pytest.mark.parametrize("text", TEXTS)
def test_ids_equal_those_of_transformers(codec, tokenizer, text):
    messages = [{"role": role, "content": text.replace("</s>", "")} for role in ("system", "user", "assistant", "user")]
    assert codec.encode(text) == tokenizer(text).input_ids
    assert codec.encode_chat(messages) == tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


def test_stop_tokens(codec):
    assert codec.stop_ids == [5, 257]


@pytest.mark.parametrize("text", TEXTS)
def test_streams_whole_characters(codec, text):
    pieces = list(codec.stream(codec.encode(text)))
    assert "".join(pieces) == text.replace("</s>", "") and len(pieces) >= len("".join(pieces)) - 1


def test_a_character_cut_off_at_the_end_is_dropped(codec):
    assert list(codec.stream(codec.encode("a世")[:-1])) == ["a"]


def test_spaces_survive_a_tokenizer_that_strips_the_first():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "<x>": 2}))
    backend.add_special_tokens(["<x>"])
    backend.decoder = tokenizers.decoders.Metaspace()
    codec = Codec(backend.to_str(), None, {}, [])
    assert "".join(codec.stream([0, 2, 1])) == "one two"
    assert "".join(codec.stream([1], after=[0])) == " two"


def test_template_failures_name_their_cause(codec):
    with pytest.raises(vkcore.VkcoreError, match="unknown role"):
        codec.encode_chat([{"role": "tool", "content": ""}])
    with pytest.raises(vkcore.VkcoreError, match="unsafe"):
        dataclasses.replace(codec, chat_template="{{ messages.append(1) }}").encode_chat([])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_prompt_files_read_alike(tmp_path, encoding, line_end):
    (tmp_path / "prompt").write_bytes(" Größe\n\n世界?\n".replace("\n", line_end).encode(encoding))
    assert read_prompt(tmp_path / "prompt") == " Größe\n\n世界?"


def test_other_encodings_are_refused(tmp_path, codec):
    (tmp_path / "prompt").write_bytes("Größe".encode("cp1252"))
    with pytest.raises(vkcore.VkcoreError, match="not UTF-8"):
        read_prompt(tmp_path / "prompt")
    with pytest.raises(vkcore.VkcoreError, match="not UTF-8"):
        codec.encode("Größe".encode("cp1252").decode(errors="surrogateescape"))


@pytest.mark.parametrize("text", ["a" + " " * 100_000 + "b", "a " + "x" * 100_000], ids=["dropped", "unknown"])
def test_a_long_text_of_few_tokens_fits(text):
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "b": 2, "x": 3, "##x": 4}))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    codec = Codec(backend.to_str(), None, {}, [])
    assert codec.encode(text, context=2) == backend.encode(text).ids
    with pytest.raises(vkcore.VkcoreError, match="has 2 tokens; the context holds 1"):
        codec.encode(text, context=1)
