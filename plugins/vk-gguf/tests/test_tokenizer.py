import pytest
from vk_gguf import load_codec

from vkcore import VkcoreError


def test_ids_match_llama_cpp(tokenizer_case, variant, expected):
    codec = load_codec(variant(**tokenizer_case["variant"]))
    text = expected["text"].translate(dict.fromkeys(map(ord, tokenizer_case["skipped"])))
    assert codec.encode(text) == list(map(int, tokenizer_case["ids"].split()))


@pytest.mark.parametrize("file", ["words-gpt2", "words-llama"])
def test_decoding_gives_the_text_without_control_tokens(files, file):
    codec, text = load_codec(files / f"{file}.gguf"), "Привет,  世界 🙂\n\tzebra"
    assert "".join(codec.stream(codec.encode(f"{text}<|im_end|>"))) == text
    assert "".join(codec.stream(codec.encode("<think>"))) == "<think>"


def test_the_template_gets_the_special_tokens_once(files):
    codec = load_codec(files / "gemma2.gguf")
    ids = codec.encode_chat([{"role": "user", "content": "Hi"}])
    assert ids == codec.encode("<|im_start|>user\nHi<|im_end|><|im_start|>") and ids.count(1) == 1


def test_what_ends_a_reply(variant, contents):
    keys = contents("gemma2")[0]
    tokens, kinds = keys["tokenizer.ggml.tokens"], list(keys["tokenizer.ggml.token_type"])
    named = [tokens.index("<|im_end|>"), tokens.index("<|endoftext|>")]
    ids = {"tokenizer.ggml.eos_token_id": 7, "tokenizer.ggml.eot_token_id": 8, "tokenizer.ggml.eom_token_id": 2**32 - 1}
    assert load_codec(variant("gemma2", ids)).stop_ids == [2, 7, 8, *named]
    kinds[2] = kinds[named[0]] = 1  # Gemma has </s> as a tag of HTML, and old files mark no end of turn
    assert load_codec(variant("gemma2", ids | {"tokenizer.ggml.token_type": kinds})).stop_ids == [7, 8, *named]


def test_a_reply_of_gpt_oss_goes_on_after_its_reasoning(variant, contents):
    keys = contents("gemma2")[0]
    tokens, kinds = list(keys["tokenizer.ggml.tokens"]), list(keys["tokenizer.ggml.token_type"])
    tokens[10:13], kinds[10:13] = ["<|end|>", "<|return|>", "<|call|>"], [3, 3, 3]
    codec = load_codec(variant("gemma2", {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": kinds}))
    assert {10, 11, 12} & set(codec.stop_ids) == {11, 12}


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("model", "none", "has no tokenizer"),
        ("model", "t5", "'t5', but only gpt2"),
        ("pre", "unheard-of", "'unheard-of'.*not supported"),
        ("tokens", None, "lacks the key tokenizer.ggml.tokens"),
        ("tokens", [1, 2], "each item text"),
        ("token_type", [1, 1], "must have 309 items"),
        ("merges", ["z z"], "merge 'z z' does not fit"),
        ("add_space_prefix", True, "add_space_prefix"),
        ("remove_extra_whitespaces", True, "remove_extra_whitespaces"),
    ],
)
def test_refusals(variant, key, value, message):
    with pytest.raises(VkcoreError, match=message):
        load_codec(variant("llama", {f"tokenizer.ggml.{key}": value}))
