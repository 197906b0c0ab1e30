"""Unmodified encoders and vision models from Transformers: one GPU partition, and eager's results."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from torch.export import Dim

import vkcore
from vkcore.testing import assert_same

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2}  # of the largest value
PRECISIONS = pytest.mark.parametrize("precision", TOLERANCES)
SENTENCES = [
    "A compiler sees the whole graph ahead of time.",
    "Hello.",
    "Padding makes short sentences as long as the longest one in their batch, and a mask hides it again.",
]
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}


def check(model, calls, precision, *, dynamic=False, checking_mode=True, tolerance=None):
    """Compile at the first of `calls`, each a dict of keyword arguments, and compare at all of them."""
    sizes = {0: Dim("batch", max=8), 1: Dim("length", max=64)}
    shapes = dict.fromkeys(calls[0], sizes) if dynamic else None
    program = vkcore.compile(model.eval(), (), calls[0], dynamic_shapes=shapes, precision=precision, fallback=False)
    assert program.report.partitions == 1
    with vkcore.load(program, check=checking_mode) as loaded, torch.no_grad():
        for inputs in calls:
            assert_same(dict(loaded(**inputs)), dict(model(**inputs)), tolerance or TOLERANCES[precision])
    return program.report


def padded(*lengths):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask.long()}


@PRECISIONS
def test_small_resnet(precision):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[2], num_labels=10)
    model = hf.ResNetForImageClassification(config)
    model.train()(torch.randn(4, 3, 30, 30))  # gives the batch norms statistics of their own
    report = check(model, [{"pixel_values": torch.randn(2, 3, 30, 30)}], precision)
    assert report.rewrites["vk-conv"] == report.ops["aten.convolution.default"] == 8


@PRECISIONS
def test_small_vit(precision):
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=4, num_labels=10, **LAYERS))
    check(model, [{"pixel_values": torch.randn(2, 3, 16, 16)}], precision)


@PRECISIONS
def test_small_bert(precision):
    model = hf.BertModel(hf.BertConfig(vocab_size=50, **LAYERS))
    check(model, [padded(9, 4, 6), padded(12), padded(2, 7)], precision, dynamic=True)


def test_small_whisper_encoder():
    config = hf.WhisperConfig(
        d_model=32, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=48, max_source_positions=10
    )
    check(
        hf.models.whisper.modeling_whisper.WhisperEncoder(config), [{"input_features": torch.randn(1, 80, 20)}], "fp32"
    )


def test_small_t5_encoder():
    model = hf.T5EncoderModel(hf.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=48, num_layers=2, num_heads=2))
    check(model, [padded(9, 4, 6), padded(40)], "fp32", dynamic=True)


def real_weights(test):
    return pytest.mark.slow(pytest.mark.hub(PRECISIONS(test)))


def picture():
    """Smooth, as photographs are, and already normalised."""
    return torch.nn.functional.interpolate(torch.randn(1, 3, 12, 12), (224, 224), mode="bicubic")


def tokenized(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    batches = SENTENCES, SENTENCES[:1], SENTENCES[:2]
    return [dict(tokenizer(batch, padding=True, return_tensors="pt")) for batch in batches]


@real_weights
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifier(name, precision):
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    check(model, [{"pixel_values": picture()}], precision, checking_mode=False)


@real_weights
def test_minilm(precision):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    check(hf.AutoModel.from_pretrained(name), tokenized(name), precision, dynamic=True, checking_mode=False)


@real_weights
def test_whisper_encoder(precision):
    name, rate = "openai/whisper-tiny", 16_000
    seconds = np.arange(5 * rate) / rate
    chirp = np.sin(2 * np.pi * 200 * seconds**2) + 0.05 * np.random.default_rng(0).standard_normal(len(seconds))
    features = hf.AutoFeatureExtractor.from_pretrained(name)(chirp, sampling_rate=rate, return_tensors="pt")
    encoder = hf.WhisperModel.from_pretrained(name).encoder
    x, tolerance = features.input_features, None
    if precision == "fp16":  # this model magnifies rounding, so the bound is eager's own error in halves
        with torch.no_grad():
            exact, halved = encoder.eval()(x)[0], copy.deepcopy(encoder).half()(x.half())[0]
        tolerance = float((halved - exact).abs().max() / exact.abs().max())
    check(encoder, [{"input_features": x}], precision, checking_mode=False, tolerance=tolerance)


@real_weights
def test_t5_encoder(precision):
    name = "google-t5/t5-small"
    check(hf.T5EncoderModel.from_pretrained(name), tokenized(name), precision, dynamic=True, checking_mode=False)
