"""sentence-transformers is the reference."""

import json
import shutil
import string
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from vk_embed import Embedder

from vkcore import VkcoreError

CONTEXT = 40
TEXTS = ["A cat.", "", " Größe 🙂 [SEP] x\n", "z", "seventeen letters ok", "it is a text of thirty-two tokens ok"]
LONG = string.ascii_letters.replace("", " ")


def save(folder, config, *later, side="right", **options):
    """A random model with a token for each letter."""
    words = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *".:"]
    words += [f"##{letter}" for letter in string.ascii_lowercase]
    tokenizer = transformers.BertTokenizer(
        {word: at for at, word in enumerate(words)}, do_lower_case=False, padding_side=side, truncation_side=side
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = config(vocab_size=len(words), pad_token_id=1, max_position_embeddings=64, initializer_range=0.2, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    first = modules.Transformer(str(folder / "base"), max_seq_length=CONTEXT, do_lower_case=True)
    SentenceTransformer(modules=[first, *later], device="cpu", **options).save(
        str(folder / "model"), create_model_card=False
    )
    return folder / "model"


def expected(folder, texts):
    return SentenceTransformer(str(folder), device="cpu").encode(texts)


def assert_close(actual, wanted, tolerance=2e-5):
    np.testing.assert_allclose(actual, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0, strict=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    pooling = modules.Pooling(32, ("mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"))
    later = [pooling, modules.Dense(6 * 32, 20), modules.Normalize()]
    options = {"prompts": {"document": "d: "}, "default_prompt_name": "document", "truncate_dim": 17}
    return save(tmp_path_factory.mktemp("bert"), transformers.BertConfig, *later, **options)


@pytest.fixture(scope="module")
def model(folder):
    with Embedder(folder, parallel=4) as model:
        yield model


def test_every_pooling_with_a_dense_layer_and_a_prompt(model, folder):
    assert (model.context, model.dimensions) == (CONTEXT, 17)
    assert_close(model.embed(TEXTS), wanted := expected(folder, TEXTS))
    assert_close(model.embed(TEXTS[0]), wanted[0])
    assert model.embed([]).shape == (0, 17)


def test_token_ids(model, folder):
    ids = SentenceTransformer(str(folder), device="cpu").tokenizer([f"d: {text}" for text in TEXTS])["input_ids"]
    assert [each.tolist() for each in model.tokenize(TEXTS)] == ids
    assert_close(model.embed([*ids, [7]])[:-1], expected(folder, TEXTS))


def test_a_long_text_is_refused_or_cut(model, folder):
    texts = ["a", LONG, LONG * 1000, " " * 10**5 + LONG]
    for text in [*texts[1:], [5] * (CONTEXT + 1)]:
        with pytest.raises(VkcoreError, match=f"Input 1 .* more tokens than the {CONTEXT}"):
            model.embed(["a", text])
    assert_close(model.embed(texts, truncate=True), expected(folder, texts))


@pytest.mark.parametrize("bad", [[], [-1], [59], [10**30], [1.5], [[1]], [1, [2]], ["a"], 7, None, "\ud800"], ids=ascii)
def test_a_bad_input(model, bad):
    with pytest.raises(VkcoreError):
        model.embed([bad])


def test_threads_share_batches(model):
    alone, before = [model.embed(text) for text in TEXTS], model.stats()
    with ThreadPoolExecutor(12) as pool:
        assert_close(np.stack(list(pool.map(model.embed, TEXTS * 8))), np.stack(alone * 8))
    assert model.stats().steps - before.steps < 8 * len(TEXTS)


def test_closing_ends_what_is_under_way(model, folder):
    with Embedder(folder, parallel=1, context=16) as other:
        future = other.submit([[5]] * 5000)
    with pytest.raises(VkcoreError, match="closed"):
        future.result(60)
    with pytest.raises(VkcoreError, match="closed"):
        other.embed("a")


def test_a_compiled_model_runs_wholly_on_the_gpu_without_torch(model, folder):
    code = "import sys, vk_embed; vk_embed.Embedder(sys.argv[1]).embed('a'); assert 'torch' not in sys.modules"
    result = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "Loading...\n")


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("modules.json", lambda modules: modules[1].update(type="mine.Pooling"), "--trust-remote-code"),
        ("modules.json", lambda modules: modules[1].update(path="../other"), "outside the model's folder"),
        ("modules.json", list.clear, "lists no module"),
        ("modules.json", lambda modules: modules.pop(1), "does not embed a text"),
        ("config_sentence_transformers.json", lambda fields: fields.update(model_type="CrossEncoder"), "CrossEncoder"),
        ("1_Pooling/config.json", lambda fields: fields.update(include_prompt=False), "prompt that pooling leaves"),
    ],
)
def test_a_model_that_is_refused(folder, tmp_path, file, change, words):
    edit(shutil.copytree(folder, tmp_path / "copy") / file, change)
    with pytest.raises(VkcoreError, match=words):
        Embedder(tmp_path / "copy")


def test_a_context_past_the_models(folder):
    with pytest.raises(VkcoreError, match=f"reads up to {CONTEXT} tokens"):
        Embedder(folder, context=CONTEXT + 1)


@pytest.mark.slow
def test_a_changed_module_is_compiled_again(tmp_path):
    folder = save(tmp_path, transformers.BertConfig, modules.Pooling(32, "mean"))
    for mode in ("mean", "cls"):
        edit(folder / "1_Pooling/config.json", lambda fields, mode=mode: fields.update(pooling_mode=mode))
        with Embedder(folder) as model:
            assert_close(model.embed(TEXTS), expected(folder, TEXTS))


def qwen(**sizes):
    return transformers.Qwen3Config(num_key_value_heads=1, head_dim=16, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "pooling", "side"),
    [
        (transformers.XLMRobertaConfig, "cls", "right"),
        (transformers.MPNetConfig, "mean", "right"),
        (qwen, "lasttoken", "left"),
    ],
)
def test_other_families(tmp_path, capsys, config, pooling, side):
    folder, texts = save(tmp_path, config, modules.Pooling(32, pooling), side=side), [*TEXTS, LONG * 100]
    with Embedder(folder) as model:
        assert_close(model.embed(texts, truncate=True), expected(folder, texts))
    assert "on the CPU" not in capsys.readouterr().err


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {}, 2e-5),
        ("intfloat/e5-small-v2", {}, 2e-5),
        ("sentence-transformers/all-MiniLM-L6-v2", {"precision": "fp16"}, 1e-2),
        ("sentence-transformers/all-MiniLM-L6-v2", {"quantize": "int8"}, 1e-1),
    ],
)
def test_a_real_model(monkeypatch, capsys, name, options, tolerance):
    monkeypatch.setenv("VKCORE_CHECK", "0")
    texts = [*TEXTS, "query: how much protein should a child eat?", "The train leaves at noon. " * 100]
    with Embedder(name, **options) as model:
        vectors, wanted = model.embed(texts, truncate=True), expected(name, texts)
    assert "on the CPU" not in capsys.readouterr().err
    print(f"{name} {options}: the largest difference is {np.abs(vectors - wanted).max():.1e}")
    assert_close(vectors, wanted, tolerance)
