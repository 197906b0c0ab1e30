"""Encoder-decoder models give the text that Transformers does."""

import io
import json
import random

import pytest
import sentencepiece
import torch
import transformers
from vk_llm import LLM, store
from vk_llm.building import codec_of
from vk_llm.commands import Precision, Quantize, generate
from vk_llm.errors import ContextFull
from vk_llm.recipe import recipe_of
from vk_llm.reply_text import ReplyText
from vk_llm.requests import Request
from vk_llm.seq2seq.export import compile_seq2seq
from vk_llm.seq2seq.rules import BANNED, Rules
from vk_llm.seq2seq.runner import load_seq2seq

from vkcore import VkcoreError

IDS = dict(vocab_size=258, bos_token_id=256, eos_token_id=257, pad_token_id=1, decoder_start_token_id=257)
T5 = dict(d_model=32, d_kv=8, d_ff=48, num_heads=4, num_layers=1, num_decoder_layers=2)
BART = dict(d_model=32, encoder_layers=2, decoder_layers=1, max_position_embeddings=48, init_std=0.5)
BART |= {
    f"{part}_{size}": n for part in ("encoder", "decoder") for size, n in (("ffn_dim", 48), ("attention_heads", 4))
}


def model_of(kind, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **IDS, **sizes)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    model.generation_config.forced_eos_token_id = None
    return model


def expected_tokens(model, prompt, count, **options):
    return model.generate(torch.tensor([prompt]), max_new_tokens=count, num_beams=1, **options)[0, 1:].tolist()


def assert_same_reply(model, llm, prompt, count):
    outputs = list(llm.stream(Request(prompt, count, ignore_eos=True, logprobs=0)))
    tokens = [output.token for output in outputs]
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[257, *tokens[:-1]]])).logits[0]
    assert len(tokens) == count and tokens == logits.argmax(-1).tolist()
    logprobs = torch.tensor([output.logprobs.chosen for output in outputs])
    torch.testing.assert_close(logprobs, logits.log_softmax(-1).amax(-1), atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def bart(tmp_path_factory, tokenizer):
    """A model with the generation config of a summariser, its folder, and an LLM. It writes only printable ASCII."""
    model, folder = model_of("bart", **BART), tmp_path_factory.mktemp("bart")
    model.final_logits_bias[0, 94:], model.final_logits_bias[0, 257] = -100, 8
    model.generation_config.update(forced_bos_token_id=256, no_repeat_ngram_size=2, min_length=14, num_beams=4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VKCORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        with LLM(folder) as llm:
            yield model, folder, llm


def test_the_generation_config_is_applied(bart, tokenizer):
    model, _, llm = bart
    prompts = ["A long prompt, which the next must not see.", "Hi"]
    expected = [expected_tokens(model, tokenizer.encode(prompt), 31) for prompt in prompts]
    assert llm.generate(prompts, max_tokens=30) == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert expected[1] != expected_tokens(model, tokenizer.encode("Hi"), 31, no_repeat_ngram_size=0)


def test_the_command_reuses_the_program_and_says_what_it_does_not_apply(bart, capsys):
    _, folder, llm = bart
    generate(str(folder), "Hi", max_tokens=6, context=16)
    shown = capsys.readouterr()
    assert shown.out == llm.generate("Hi", max_tokens=6) and len(shown.out) == 6
    assert "not applied: num_beams=4" in shown.err
    assert not any(words in shown.err for words in ("Compiling", "on the CPU", "continues the prompt"))


def test_prompt_and_reply_each_have_the_whole_context(bart):
    *_, llm = bart
    outputs = list(llm.stream(Request([5] * 48, ignore_eos=True)))
    assert (len(outputs), outputs[-1].finish) == (47, "context")
    with pytest.raises(ContextFull, match="49 tokens"):
        llm.generate("x" * 48)


def test_options_of_a_request_work(bart, tokenizer):
    model, _, llm = bart
    expected = expected_tokens(model, tokenizer.encode("Hi"), 11, repetition_penalty=3.0)
    assert llm.generate("Hi", max_tokens=10, repetition_penalty=3.0) == tokenizer.decode(expected[1:])
    # The schema's end overrules the model's least length.
    assert json.loads(llm.generate("Hi", json_schema={"type": "boolean"})) in (True, False)


def test_calibration_is_refused(bart):
    with pytest.raises(VkcoreError, match="has an encoder"):
        LLM(bart[1], quantize="int4", calibrate=True)


def test_t5_at_every_kind_of_length_and_with_one_mask_for_all_layers(tokenizer):
    model = model_of("t5", **T5, relative_attention_max_distance=20, relative_attention_num_buckets=8)
    program = compile_seq2seq(model, context=16, max_context=1 << 24, fallback=False)
    ops = program.methods["decode"].report.ops
    assert (ops["vk.cached_attention"], ops["vk.attention"], ops["vk.mask_spans"]) == (2, 2, 2)
    with LLM._around(load_seq2seq(program, program.metadata, 70), codec_of(tokenizer, 257)) as llm:
        for length, count in ((70, 30), (1, 3), (37, 3)):
            assert_same_reply(model, llm, torch.randint(256, (length,)).tolist(), count)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["marian", "mbart", "m2m_100", "pegasus", "blenderbot", "mt5", "umt5"])
def test_other_architectures(kind, tokenizer):
    model = model_of(kind, **(T5 if "t5" in kind else BART))
    program = compile_seq2seq(model, context=32, max_context=48, fallback=False)
    with LLM._around(load_seq2seq(program, program.metadata, 40), codec_of(tokenizer, 257)) as llm:
        assert_same_reply(model, llm, list(range(10, 29)), 20)


def test_a_model_that_sees_its_padding_is_refused():
    model = model_of("bart", **BART)
    model.get_encoder().register_forward_pre_hook(
        lambda _, args, named: (args, named | {"attention_mask": None}), with_kwargs=True
    )
    with pytest.raises(VkcoreError, match="logits change"):
        compile_seq2seq(model, context=16)


@pytest.mark.parametrize("ngram", [1, 2, 3])
def test_rules_ban_what_transformers_bans(ngram):
    settings = transformers.GenerationConfig(
        no_repeat_ngram_size=ngram, min_length=4, eos_token_id=5, bad_words_ids=[[6]], begin_suppress_tokens=[7]
    )
    processors = transformers.LogitsProcessorList(
        [
            transformers.NoRepeatNGramLogitsProcessor(ngram),
            transformers.MinLengthLogitsProcessor(4, 5),
            transformers.NoBadWordsLogitsProcessor([[6]], 5),
            transformers.SuppressTokensAtBeginLogitsProcessor([7], 1),
        ]
    )
    history = torch.randint(4, (30,), generator=torch.Generator().manual_seed(0))
    for position in range(30):
        ours = Rules(settings)(torch.zeros(8), history, torch.tensor(position), torch.tensor(1))
        assert torch.equal(ours <= BANNED, processors(history[None, : position + 1], torch.zeros(1, 8))[0].isinf())


def test_spaces_are_tidied_piece_by_piece_as_transformers_tidies_the_whole(tokenizer):
    codec, generator = codec_of(tokenizer, 257), random.Random(0)
    for stop in ["no stop", "a n"] * 200:
        text = "".join(generator.choices([" ", " ", "'", ".", "?", ",", "n't", "n", "s", "m", "ve", "re", "a"], k=12))
        reply = ReplyText(codec, stop=[stop], tidies_spaces=True)
        shown = "".join(map(reply.add, tokenizer.encode(text))) + reply.finish()
        assert shown == tokenizer.clean_up_tokenization(text).partition(stop)[0]


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marians_tokenizer_is_converted(tmp_path):
    texts = {"source": "The house is wonderful, and my sister lives in it.", "target": "Das Haus ist schön, Schwester."}
    pieces = ["</s>", "<unk>", ">>deu<<"]
    for side, text in texts.items():
        trained = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text, *text.split()]), model_writer=trained, vocab_size=60, hard_vocab_limit=False
        )
        (tmp_path / f"{side}.spm").write_bytes(trained.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
        pieces += map(processor.id_to_piece, reversed(range(3, len(processor))))
    vocabulary = {piece: token for token, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
    tokenizer = transformers.MarianTokenizer(*(str(tmp_path / n) for n in ("source.spm", "target.spm", "vocab.json")))
    codec = codec_of(tokenizer, 0)
    for text in (texts["source"], ">>deu<< my  house\n is \N{LATIN SMALL LIGATURE FI}ne ", " it is 東京, ist"):
        assert codec.encode(text) == tokenizer.encode(text)
    reply = tokenizer(text_target=texts["target"]).input_ids
    assert "".join(codec.stream(reply)) == texts["target"]


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("precision", list(Precision))
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models_give_transformers_greedy_text(name, precision, capsys, monkeypatch):
    monkeypatch.setenv("VKCORE_CHECK", "0")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    story = "The bridge closed on Monday after a lorry struck it. Engineers say that it won't open before May. " * 4
    for prompt in ("translate English to French: Where is the station, please?", f"summarize: {story}"):
        generate(name, prompt, max_tokens=24, precision=precision)
        expected = expected_tokens(model, tokenizer.encode(prompt), 24)
        assert capsys.readouterr().out == tokenizer.decode(expected, skip_special_tokens=True)
    assert store.find_or_build(recipe_of(name, Quantize.none, None, False, precision, False, None)).cpu_ops == []
