"""Files become the samples and the spectrogram that the model was trained on."""

import io
import wave

import av
import numpy as np
import pytest
from vk_transcribe.audio import Recording
from vk_transcribe.building import describe
from vk_transcribe.spectrogram import Spectrogram

from vkcore import VkcoreError


def tone(rate, seconds=1.0):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def read(audio):
    with Recording(audio) as recording:
        return np.concatenate([np.zeros(0), *recording.samples(16000)])


def assert_is_tone(samples, amplitude):
    assert 16000 <= len(samples) < 18500  # Lossy codecs pad their last block.
    spectrum = np.abs(np.fft.rfft(samples[4000:12000])) / 4000
    assert spectrum.argmax() == 220 and spectrum.max() == pytest.approx(amplitude, rel=0.1)


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.wav", "pcm_s24le", 96000, "5.1"),
        ("a.flac", "flac", 44100, "7.1"),
        ("a.mp3", "mp3", 22050, "stereo"),
        ("a.m4a", "aac", 48000, "stereo"),
        ("http:a?.ogg", "libopus", 48000, "mono"),
    ],
)
def test_any_format_rate_and_channels(record, monkeypatch, tmp_path, name, codec, rate, layout):
    channels = np.zeros((rate, av.AudioLayout(layout).nb_channels))
    channels[:, -1] = tone(rate)
    record(name, channels, rate, codec, layout)
    monkeypatch.chdir(tmp_path)
    assert_is_tone(read(name), 0.4 / channels.shape[1])


@pytest.mark.parametrize("count", [3, 11, 32])
@pytest.mark.parametrize("rate", [16000, 11025])
def test_channels_with_no_layout_from_an_open_file(count, rate):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((count, 2, rate, 0, "NONE", ""))
        writer.writeframes((tone(rate).repeat(count) * 32767).astype("<i2").tobytes())
    file.seek(0)
    assert_is_tone(read(file), 0.4)
    assert not file.closed


def test_a_file_whose_format_changes_midway(record):
    first = record("a.mp3", tone(44100).repeat(2), 44100, "mp3", "stereo").read_bytes()
    samples = read(io.BytesIO(first + record("b.mp3", tone(32000, 2), 32000, "mp3").read_bytes()))
    assert_is_tone(samples[:16000], 0.4)
    assert_is_tone(samples[-16000:], 0.4)


def test_a_damaged_file_gives_what_is_left_and_says_so(record, capsys):
    data = bytearray(record("a.m4a", tone(16000, 4), codec="aac").read_bytes())
    data[3000:4000] = b"\xff" * 1000
    assert_is_tone(read(io.BytesIO(data))[-16000:], 0.4)
    assert "is damaged" in capsys.readouterr().err


def test_samples_that_are_not_numbers_become_silence(record):
    assert read(record("a.wav", np.array([0.5, np.nan, np.inf]))).tolist() == [0.5, 0, 0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.wav", None, "Cannot open.*No such file"),
        (".", None, "Cannot open.*directory"),
        ("a.wav", b"", "is empty"),
        ("a.wav", b"RIFF\0\0\0\0WAVE", "no known format"),
        ("a.mp3", b"Dear diary,\n" * 100, "no known format"),
        ("a.pgm", b"P5 2 2 255\n\0\0\0\0", "no audio track"),
        ("list.ffconcat", b"ffconcat version 1.0\nfile other.wav\n", "no known format"),
    ],
)
def test_what_is_not_audio_is_refused(record, tmp_path, name, content, words):
    record("other.wav", tone(16000))
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(VkcoreError, match=words):
        read(tmp_path / name)


@pytest.mark.parametrize("length", [0, 1, 777, 15999, 16000, 16001, 16160, 32000, 51239])
def test_the_spectrogram_is_that_of_transformers(whisper, length):
    model, extractor, *_ = whisper
    noise = np.random.default_rng(0).normal(size=length) * np.geomspace(1e-5, 1, length)
    samples, sound = noise.astype(np.float32), describe(model.config, model.generation_config, extractor).sound
    ours = Spectrogram(np.array_split(samples, 7), sound)
    expected = extractor(samples, sampling_rate=16000, truncation=False).input_features
    for start in range(0, expected.shape[-1], 70):
        part = expected[..., start : start + 100]
        padded = np.pad(part, [(0, 0), (0, 0), (0, 100 - part.shape[-1])])
        np.testing.assert_allclose(ours.window(start), padded, atol=1e-4)
    assert ours.frames == length // 160
