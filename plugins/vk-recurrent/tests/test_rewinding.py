"""Recurrent state cannot go back. Every way of going back must still give what Transformers gives."""

import io
import itertools
import random
import subprocess
import sys
from contextlib import closing

import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from vk_llm import console
from vk_llm.commands import chat
from vk_llm.decoder import ContextFull, Decoder
from vk_llm.export import compile_decoder

import vkcore
from vkcore.testing import assert_same

CONTEXT, CHUNK = 64, 8
PROMPT = list(range(10, 21))
# Like those of reasoning models, it opens a reply with something that it leaves out of earlier turns.
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}a:"
FORGETFUL_TEMPLATE = TEMPLATE + "<t>"


@pytest.fixture(scope="module")
def reference(shrunk):
    model = shrunk("qwen3_5_text")
    model.lm_head.weight.data[94:] *= 0.01  # so that it writes only printable ASCII
    return model


@pytest.fixture(scope="module")
def greedy(reference):
    @torch.no_grad()
    def run(text, count):
        ids = list(text)
        for _ in range(count):
            logits = reference(torch.tensor([ids]), use_cache=False).logits[0, -1]
            ids.append(int(logits.argmax()))
        return ids[len(text) :], logits

    return run


@pytest.fixture(scope="module")
def decoder(reference):
    program = compile_decoder(reference, context=CONTEXT, chunk=CHUNK, fallback=False)
    with vkcore.load(program, check=False) as model:  # the checking mode would wait for each step
        yield Decoder(model, context=CONTEXT, chunk=CHUNK, prepare=False)


@pytest.fixture
def check(decoder, greedy):
    """Puts all of `text` after `position` to the decoder, which must compute from `start` and agree."""

    def run(text, position, start=None, decoder=decoder):
        assert start is None or decoder.resume_at(text[position:], position) == start
        tokens, logits = greedy(text, 2)
        assert list(decoder.generate(text[position:], 2, position=position)) == tokens
        assert_same(torch.tensor(decoder.logits()), logits)
        return text + tokens

    return run


def take(tokens, count):
    with closing(tokens):
        return list(itertools.islice(tokens, count))


def test_a_prompt_that_adds_to_the_text_computes_only_what_is_new(check):
    text = check(PROMPT, 0, start=0)
    check([*text, 5, 6], len(text) - 1, start=len(text) - 1)


def test_going_back_reads_the_text_again(check):
    text = check(PROMPT, 0)
    text = check([*text[:7], 3, 4], 7, start=0)
    check(text[:-1], len(text) - 2, start=0)  # the same text, whose last logits are gone


@pytest.mark.parametrize("more, goes_on", [([5], True), ([], False), (None, False)])
def test_the_step_that_was_queued_ahead_is_accounted_for(decoder, check, more, goes_on):
    """That step has read the last token that was yielded. The next prompt may start with it, be it, or replace it."""
    text = PROMPT + take(decoder.generate(PROMPT, 9), 3)
    following = [*text[:-1], text[-1] + 1, 5] if more is None else text + more
    check(following, len(text) - 1, start=len(text) if goes_on else 0)


@pytest.mark.parametrize("calls", [0, 1, 2, 3])
def test_an_interrupted_generation_is_not_trusted(decoder, check, calls, monkeypatch):
    text = check(PROMPT[:3], 0)[:-1]
    submit, count = vkcore.Model.submit, itertools.count()

    def interrupted(*args):
        pending = submit(*args)
        if next(count) == calls:
            raise KeyboardInterrupt
        return pending

    monkeypatch.setattr(vkcore.Model, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(decoder.generate(PROMPT, 9, position=len(text)))
    check([*text, *PROMPT, 7, 8, 9], len(text), start=0)


def test_a_failed_prompt_and_a_reset_are_survived(decoder, check):
    text = check(PROMPT, 0)
    with pytest.raises(vkcore.VkcoreError, match="999"):
        list(decoder.generate([1, 999], 2, position=len(text) - 1))
    decoder.model.reset()
    text = check([*text, 5], len(text) - 1, start=0)
    decoder.model.reset()
    check([*text, 6], 0, start=0)


def test_a_full_context_and_a_position_past_the_text(decoder, check):
    tokens = []
    with pytest.raises(ContextFull):
        tokens.extend(decoder.generate(PROMPT * 5, 99))
    check((PROMPT * 5 + tokens)[:60], 58)
    with pytest.raises(vkcore.VkcoreError, match="has read only 62 tokens"):
        decoder.generate([1], 1, position=63)


def test_two_decoders_over_one_model(decoder, check):
    text = check(PROMPT, 0)
    check([*PROMPT, 1, 2, 3], 0, decoder=Decoder(decoder.model, context=CONTEXT, chunk=CHUNK, prepare=False))
    check([*text, 4], len(PROMPT), start=0)


def test_a_snapshot_spares_reading_all_of_the_text_again(decoder, check):
    text = check(PROMPT, 0)
    text = check([*text[:9], *range(30, 51)], 9, start=0)  # 30 tokens, so the snapshot is at 14
    text = check([*text[:28], 1, 2, 3], 28, start=14)
    text = check([*text[:29], *range(60, 73)], 29, start=14)  # 42 tokens, which moves it to 26
    text = check([*text[:26], 5], 26, start=26)
    text = check([*text[:25], 6, 7], 25, start=0)
    text = check([*text, *range(20)], len(text) - 1)
    decoder.model.reset()
    text = check(text[:20], 0, start=0)
    check([*text[:19], 8], 19, start=0)


def test_random_edits(decoder, check):
    chance, text = random.Random(0), check(PROMPT, 0)
    for _ in range(25):
        position = min(max(len(text) - chance.choice([1, 1, 2, 3, 15]), 0), 40)
        text = text[: position + chance.randrange(3)] + chance.sample(range(99), chance.randint(1, 9))
        if chance.random() < 0.5:
            text += take(decoder.generate(text[position:], 3, position=position), chance.randint(1, 3))
        else:
            text = check(text, position)


@pytest.fixture(scope="module")
def tokenizer():
    """One token a byte."""
    vocabulary = dict(zip([*sorted(ByteLevel.alphabet()), "<s>", "<|endoftext|>"], itertools.count()))
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])


@pytest.mark.slow
def test_a_cached_model_runs_with_the_plugin_disabled(reference, greedy, tokenizer, tmp_path, monkeypatch):
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setenv("VKCORE_DISABLE", "vk-recurrent")
    command = [sys.executable, "-m", "vkcore.cli", "generate", str(tmp_path), "Hi", "--raw", "--max-tokens", "4"]
    for _ in range(2):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.stdout.strip() == tokenizer.decode(greedy(tokenizer.encode("Hi"), 4)[0]), done.stderr
    assert "vk_recurrent" in done.stderr and "Compiling" not in done.stderr


@pytest.mark.parametrize("template, computed", [(TEMPLATE, 18), (FORGETFUL_TEMPLATE, 21)])
def test_chat(reference, greedy, tokenizer, template, computed, tmp_path, monkeypatch, capsys):
    def answer(*turns, count=4):
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return tokenizer.decode(greedy(tokenizer.encode(text), count)[0])

    def show_until_ctrl_c(text):
        show(text)
        if next(shown) == 15:
            raise KeyboardInterrupt

    show, shown = console.show, itertools.count()
    tokenizer.chat_template = template
    reference.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setenv("VKCORE_CHECK", "0")
    monkeypatch.setattr(console, "show", show_until_ctrl_c)
    lines = b"Hi\nMore\n/clear\nHi\nStop\nAgain\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(lines))))
    chat(str(tmp_path), max_tokens=4, context=CONTEXT)
    out, err = capsys.readouterr()
    first = answer("Hi")
    begun = answer("Hi", first, "Stop", count=1)
    last = answer("Hi", first, "Stop", begun, "Again")
    assert out.splitlines() == [first, answer("Hi", first, "More"), first, begun, last]
    assert f"Prompt: {computed} tokens" in err and "Stopped." in err
