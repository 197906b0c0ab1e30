import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders
from vk_llm.building import codec_of
from vk_llm.reply_text import ReplyText
from vk_llm.text import Codec


@pytest.fixture(scope="module")
def codec(tokenizer):
    return codec_of(tokenizer, None)


def pieces(codec, text, **options):
    reply = ReplyText(codec, **options)
    return [*map(reply.add, codec.encode(text)), reply.finish()], reply.is_stopped


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "google-bert/bert-base-uncased"]
)
def test_random_tokens_read_as_the_tokenizer_decodes_them(name):
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    codec, last = codec_of(tokenizer, None), tokenizer.encode("end", add_special_tokens=False)
    for _ in range(200):
        tokens = [rng.randrange(rng.choice([300, len(tokenizer) + 50])) for _ in range(12)] + last
        assert "".join(codec.stream(tokens)) == tokenizer.backend_tokenizer.decode(tokens).removeprefix("##")


def test_byte_tokens_and_the_first_space():
    vocabulary = {piece: at for at, piece in enumerate(["▁a", "<0xC3>", "<0xA9>", "<0x20>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    codec = Codec(backend.to_str(), None, {}, [])
    assert [codec.token_bytes(token) for token in range(5)] == [b" a", b"\xc3", b"\xa9", b" ", b""]
    assert list(codec.stream([0, 1, 2, 0])) == ["a", "é", " a"]
    assert list(codec.stream([3, 0])) == [" a"]
    assert list(codec.stream([2, 0], after=[0, 1])) == ["é", " a"]


@pytest.mark.parametrize(
    ("text", "stop", "shown", "is_stopped"),
    [
        ("one END two", ["END"], "one ", True),
        ("aaab!", ["aab"], "a", True),
        ("abcd", ["abcd", "bc"], "a", True),
        ("é世界!", ["界", ""], "é世", True),
        ("an EN an EN", ["END"], "an EN an EN", False),
    ],
)
def test_stop_strings_across_tokens(codec, text, stop, shown, is_stopped):
    got, stopped = pieces(codec, text, stop=stop)
    assert ("".join(got), stopped) == (shown, is_stopped)


def test_only_what_may_begin_a_stop_string_is_held(codec):
    assert pieces(codec, "aENxE", stop=["END"])[0] == ["", "a", "", "", "ENx", "", "E"]


def test_special_tokens_can_be_kept(codec):
    assert "".join(pieces(codec, "a</s>", keeps_special=[257])[0]) == "a</s>"
