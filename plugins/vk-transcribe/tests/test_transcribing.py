"""Transcripts are those of Transformers."""

import io
import json
import os
import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from vk_llm import LLM
from vk_llm.seq2seq.rules import BANNED
from vk_transcribe import Transcriber
from vk_transcribe.audio import Recording
from vk_transcribe.building import describe
from vk_transcribe.command import Format, transcribe
from vk_transcribe.decoder import Impression, Reply
from vk_transcribe.rules import SpeechRules
from vk_transcribe.timestamps import split
from vk_transcribe.transcript import Segment, Transcript

from vkcore import VkcoreError

SPEECH = Path(__file__).with_name("speech")  # synthesised with eSpeak NG


def babble(seconds, seed=0):
    generator = np.random.default_rng(seed)
    pitch = generator.uniform(0.05, 2, int(seconds * 20)).repeat(800)
    return (0.3 * np.sin(pitch.cumsum()) + generator.normal(0, 0.01, len(pitch))).astype(np.float32)


def expected_of(model, extractor, tokenizer, samples, **options):
    """Transformers' language, and each segment that has text."""
    features = extractor(samples, sampling_rate=16000, truncation=False, return_tensors="pt").input_features
    token = model.detect_language(features, num_segment_frames=extractor.nb_max_frames).item()
    language = options.pop("language", tokenizer.decode([token]).strip("<|>"))
    options["return_timestamps"] = len(samples) > extractor.n_samples
    segments, end = [], model.generation_config.eos_token_id
    for found in model.generate(features, language=language, return_segments=True, **options)["segments"][0]:
        if (text := tokenizer.decode(found["tokens"][found["tokens"] < end])).strip():
            times = [pytest.approx(min(float(found[edge]), len(samples) / 16000)) for edge in ("start", "end")]
            segments.append(Segment(*times, text))
    return language, segments


@pytest.fixture(scope="module")
def transcriber(whisper):
    with Transcriber(whisper[-1]) as loaded:
        yield loaded


@pytest.fixture
def loaded_once(transcriber, monkeypatch):
    """Spares the command from loading the model again, which is slow on a software driver."""
    monkeypatch.setattr("vk_transcribe.transcriber.Transcriber", lambda *_, **__: nullcontext(transcriber))


@pytest.mark.parametrize(
    ("seconds", "options"), [(1.0, {}), (3.3, {}), (1.5, {"language": "fr", "translate": True})], ids=str
)
def test_segments_are_those_of_transformers(whisper, transcriber, record, seconds, options):
    samples, done = babble(seconds), []
    result = transcriber.transcribe(record("a.wav", samples), progress=lambda _, at: done.append(at), **options)
    theirs = {"language": "fr", "task": "translate"} if options else {}
    language, segments = expected_of(*whisper[:3], samples, **theirs)
    assert (result.language, result.segments) == (language, segments) and len(segments) > seconds - 1
    assert done == sorted(done) and done[-1] == result.duration == seconds


@pytest.mark.usefixtures("loaded_once")
def test_the_command_writes_each_format(whisper, transcriber, record, tmp_path, capsys, monkeypatch):
    path, model = record("a.wav", babble(1.5)), str(whisper[-1])
    expected = transcriber.transcribe(path)
    for form in ("srt", "vtt", "json"):
        (output := tmp_path / f"out.{form.upper()}").write_text("old")
        transcribe(model, path, output)
        assert output.read_text() == getattr(expected, form)()
    assert json.loads(output.read_text())["segments"][0].keys() == {"start", "end", "text"}
    reading, writing = os.pipe()
    os.write(writing, record("a.flac", babble(0.3), codec="flac").read_bytes())
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        transcribe(model, Path("-"))
    shown = capsys.readouterr()
    assert shown.out == transcriber.transcribe(tmp_path / "a.flac").text + "\n"
    assert "Language: " in shown.err


def test_a_progress_bar_does_not_take_the_text_that_is_meant_for_a_pipe(whisper, transcriber, record, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    path = record("a.wav", babble(0.3))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(sys, "stdout", pipe := io.StringIO())
    transcribe(str(whisper[-1]), path)
    assert pipe.getvalue() == transcriber.transcribe(path).text + "\n"
    assert "Transcribing" in terminal.getvalue()
    assert not any(words in terminal.getvalue() for words in ("Compiling", "on the CPU"))


@pytest.mark.parametrize("length", [0, 40000])
def test_silence_has_no_text(whisper, transcriber, record, capsys, length):
    dither = np.random.default_rng(0).integers(-1, 2, length) / 32768
    transcribe(str(whisper[-1]), record("a.wav", dither), form=Format.vtt)
    shown = capsys.readouterr()
    assert shown.out == "WEBVTT\n\n" and "No speech" in shown.err


def test_a_loop_is_drawn_again_and_doubtful_text_in_noise_is_dropped(transcriber, record, monkeypatch):
    path, temperatures = record("a.wav", babble(0.5)), []

    def write(opening, sampling):
        temperatures.append(sampling.temperature)
        return Reply([32, 33] * (40 if sampling.temperature < 0.3 else 1), -1.5)

    monkeypatch.setattr(transcriber._decoder, "write", write)
    assert (transcriber.transcribe(path).text, temperatures) == ("AB", [0, 0.2, 0.4])
    monkeypatch.setattr(transcriber._decoder, "hear", lambda _: Impression("de", 0.7))
    assert transcriber.transcribe(path) == Transcript(None, 0.5)


def test_mistakes_are_refused(whisper, transcriber, record, tmp_path):
    path, folder = record("a.wav", babble(0.1)), whisper[-1]
    transformers.GPT2Config().save_pretrained(tmp_path / "text")
    shutil.copytree(folder, tmp_path / "old", ignore=shutil.ignore_patterns("generation_config.json"))
    for call, words in [
        (lambda: transcriber.transcribe(path, language="German"), "one of these codes: de, en, fr"),
        (lambda: transcriber.transcribe(babble(1)), "a path or an open binary file"),
        (lambda: Transcriber(tmp_path / "text"), "'gpt2', which cannot transcribe"),
        (lambda: Transcriber(tmp_path / "old"), "Copy generation_config.json"),
        (lambda: LLM(folder), "Use `vkcore transcribe`"),
        (lambda: transcribe(str(folder), path, path), "the recording itself"),
        (lambda: transcribe(str(folder), path, tmp_path / "no" / "a.srt"), "a folder that exists"),
    ]:
        with pytest.raises(VkcoreError, match=words):
            call()


def test_rules_ban_what_transformers_bans(whisper):
    model, extractor, *_ = whisper
    settings = model.generation_config
    tokens = describe(model.config, settings, extractor).tokens
    rules, opening = SpeechRules(settings, tokens), [tokens.start, tokens.languages["de"], tokens.tasks["transcribe"]]
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensAtBeginLogitsProcessor(settings.begin_suppress_tokens, 3),
            transformers.SuppressTokensLogitsProcessor(settings.suppress_tokens),
            transformers.WhisperTimeStampLogitsProcessor(settings, 3),
        ]
    )
    for _ in range(30):
        history = torch.cat([torch.tensor(opening), torch.randint(model.config.vocab_size, (17,))])
        for position in range(2, 19):
            logits = 3 * torch.randn(model.config.vocab_size)
            ours = rules(logits, history, torch.tensor(position), torch.tensor(3))
            assert torch.equal(ours < BANNED / 2, processors(history[None, : position + 1], logits[None])[0].isinf())
            history[position + 1] = ours.argmax()
    assert torch.equal(rules(logits, history, torch.tensor(0), torch.tensor(3)), logits)


@pytest.mark.parametrize(
    ("tokens", "times", "settled"),
    [
        ([1, 2], [(0, 100)], 100),
        ([12, 1, 20], [(0, 20)], 100),
        ([12, 1, 20, 22, 2, 30], [(4, 20), (24, 40)], 100),
        ([12, 1, 20, 22, 2], [(4, 20)], 20),
        ([12, 1, 20, 22, 2, 30, 30], [(4, 20), (24, 40)], 40),
    ],
)
def test_a_segment_that_the_window_cut_short_is_left_for_the_next(tokens, times, settled):
    spans, frames = split(tokens, 10, 2, 100)
    assert ([span[:2] for span in spans], frames) == (times, settled)


def test_subtitles_keep_text_as_text():
    transcript = Transcript("en", 4e4, [Segment(59.9996, 36061.02, " <b>&\n\n1 ---> 2")])
    assert transcript.srt() == "1\n00:01:00,000 --> 10:01:01,020\n<b>& 1 -> 2\n\n"
    assert transcript.vtt() == "WEBVTT\n\n00:01:00.000 --> 10:01:01.020\n&lt;b&gt;&amp; 1 ---&gt; 2\n\n"


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("size", "precision"), [("tiny", "fp32"), ("tiny", "fp16"), ("base", "fp32")])
def test_real_models_give_transformers_text(size, precision, monkeypatch, record):
    monkeypatch.setenv("VKCORE_CHECK", "0")
    name = f"openai/whisper-{size}"
    classes = transformers.AutoModelForSpeechSeq2Seq, transformers.AutoFeatureExtractor, transformers.AutoTokenizer
    parts = [kind.from_pretrained(name) for kind in classes]
    with Transcriber(name, precision=precision) as transcriber:
        for clip, language, words in (("german.opus", "de", "Morgen"), ("news.opus", "en", "Thank you for listening")):
            with Recording(SPEECH / clip) as recording:
                samples = np.concatenate(list(recording.samples(16000)))
            result = transcriber.transcribe(SPEECH / clip)
            assert (result.language, result.segments) == expected_of(*parts, samples)
            assert result.language == language and words in result.text
        assert result.duration > 30
