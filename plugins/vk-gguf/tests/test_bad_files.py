import shutil
import struct

import gguf
import numpy as np
import pytest
from vk_gguf import load_codec, load_model, tensors
from vk_gguf.header import read_header
from vk_gguf.model import GgufModel

from vkcore import VkcoreError


@pytest.fixture
def refused(monkeypatch):
    """Asserts that a file gets an error of one line, before any of its matrices is read."""

    def check(path, message):
        monkeypatch.setattr(tensors, "read_packed", lambda *_: pytest.fail("a matrix was read"))
        with pytest.raises(VkcoreError, match=message) as caught:
            load_model(path)
        assert "\n" not in str(caught.value)

    return check


@pytest.fixture
def whole(files):
    return (files / "llama.gguf").read_bytes()


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "bad.gguf").write_bytes(data)
        return tmp_path / "bad.gguf"

    return save


@pytest.mark.parametrize("length", [0, 3, 20, 100, 3000, 8000, 30000, -1])
def test_a_truncated_file(refused, saved, whole, length):
    refused(saved(whole[:length]), "bad.gguf is truncated")


@pytest.mark.parametrize(
    "after, skip, patch, message",
    [
        (b"", 0, b"PK\3\4", "not a GGUF file"),
        (b"", 0, b"version https://git-lfs", "git lfs pull"),
        (b"GGUF", 0, struct.pack("<I", 1), "has version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "is big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**63), "damaged"),
        (b"GGUF", 12, struct.pack("<Q", 2**63), "damaged"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**62), "damaged"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**62), "damaged"),
        (b"block_count", 0, struct.pack("<I", 77), "block_count.* unknown type 77"),
        (b"blk.1.attn_q.weight", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"blk.1.attn_q.weight", 4, struct.pack("<Q", 33), "impossible shape"),
        (b"blk.1.attn_q.weight", 20, struct.pack("<I", 200), "attn_q.* unknown type 200"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 0), "overlaps"),
        (b"blk.1.attn_q.weight", 24, struct.pack("<Q", 2**63), "truncated"),
        (b"blk.1.attn_q.weight", -15, b"0", "blk.0.attn_q.weight' comes twice"),
    ],
)
def test_a_damaged_header(refused, saved, whole, after, skip, patch, message):
    at = whole.index(after) + len(after) + skip
    refused(saved(whole[:at] + patch + whole[at + len(patch) :]), message)


def test_no_damage_to_a_header_gives_another_error(files, saved, whole):
    start = min(tensor.offset for tensor in read_header(files / "llama.gguf").tensors.values())
    rng, refusals = np.random.default_rng(0), 0
    for at in [*rng.integers(700, size=150), *rng.integers(start, size=150)]:
        try:
            GgufModel(saved(whole[:at] + bytes([rng.integers(256)]) + whole[at + 1 :])).codec()
        except VkcoreError:
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize(
    "file, keys, message",
    [
        ("llama", {"general.architecture": "mamba"}, "unsupported architecture 'mamba'.*llama"),
        ("llama", {"general.type": "adapter"}, "no language model.*adapter"),
        ("qwen3", {"*.expert_count": 8}, "qwen3.expert_count"),
        ("mixtral", {"*.expert_used_count": 5}, "has only 4 experts"),
        ("qwen3moe", {"*.expert_count": 5}, "do not fit its config"),
        ("qwen3moe", {"*.expert_weights_scale": 2.5}, "expert_weights_scale"),
        ("llama", {"*.logit_scale": 0.5}, "llama.logit_scale.*may change"),
        ("llama", {"*.attention.causal": False}, "causal"),
        ("llama", {"*.attention.head_count": [4, 4]}, "head_count.*whole number"),
        ("llama", {"*.attention.head_count": 0}, "head_count.*from 1"),
        ("llama", {"*.attention.head_count_kv": 3}, "does not divide"),
        ("llama", {"*.attention.value_length": 8}, "value_length"),
        ("llama", {"*.block_count": None}, "lacks the key llama.block_count"),
        ("llama", {"*.block_count": 10**6}, "only 21 tensors"),
        ("llama", {"*.block_count": 3}, "lacks weights.*layers.2"),
        ("llama", {"*.block_count": 1}, "layers.1.*no place"),
        ("llama", {"*.feed_forward_length": 64}, "do not fit.*mlp"),
        ("llama", {"*.rope.dimension_count": 8}, "dimension_count"),
        ("llama", {"*.rope.freq_base": float("nan")}, "freq_base"),
        ("llama", {"*.rope.scaling.type": "longrope"}, "scaling.type"),
        ("llama", {"*.rope.scaling.attn_factor": 2.0}, "attn_factor"),
        ("qwen2", {"*.rope.scaling.type": "yarn", "*.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ("qwen2", {"*.attention.sliding_window": 4}, "sliding_window"),
        ("gemma3", {"*.attn_logit_softcapping": 4.0}, "attn_logit_softcapping"),
        ("phi3", {"*.rope.scaling.factor": 2.0}, "scaling.factor"),
        ("qwen35", {"*.ssm.group_count": 3}, "does not divide its 8 heads"),
        ("qwen35", {"*.ssm.state_size": 16}, "state_size.*multiple of 32"),
        ("qwen35", {"*.ssm.inner_size": 128}, "inner_size.*only 256"),
        ("qwen35", {"*.ssm.conv_kernel": 3}, r"ssm_conv1d.weight has the shape \[384, 4\], not \[384, 3\]"),
        ("qwen35", {"*.full_attention_interval": 1}, "blk.0.*no place"),
        ("qwen35", {"*.nextn_predict_layers": 2}, "only 2 layers"),
        ("qwen35", {"*.rope.dimension_sections": [3, 3, 1, 1]}, "dimension_sections"),
    ],
)
def test_keys_that_cannot_be_honoured(refused, variant, file, keys, message):
    refused(variant(file, keys), message)


@pytest.mark.parametrize(
    "file, changes, message",
    [
        ("llama", {"token_embd.weight": None}, "lacks token_embd"),
        ("llama", {"blk.1.ffn_up.weight": None}, "lacks weights.*up_proj"),
        ("llama", {"blk.1.ffn_up.scale": [2]}, "ffn_up.scale, for which"),
        ("llama", {"rope_freqs.weight": [1, 2]}, "rope_freqs.weight must hold 8"),
        ("llama", {"rope_freqs.weight": [0] * 8}, "rope_freqs.weight must hold 8 positive"),
        ("qwen2", {"rope_freqs.weight": [1] * 8}, "rope_freqs.weight, for which"),
        ("phi3", {"rope_factors_long.weight": [1] * 8}, "rope_factors_short"),
        ("qwen35", {"blk.0.ssm_a": None}, "lacks weights.*A_log"),
        ("qwen3next", {"blk.0.ssm_in.weight": np.zeros((512, 64))}, "attn_.*no place"),
        ("types", {"blk.0.attn_q.weight": (np.zeros((32, 56), np.uint8), gguf.GGMLQuantizationType.IQ1_M)}, "as IQ1_M"),
    ],
)
def test_tensors_that_do_not_fit(refused, variant, file, changes, message):
    refused(variant(file, tensors=changes), message)


def test_a_state_that_would_grow(variant):
    with pytest.raises(VkcoreError, match="ssm_a holds rates of decay that are above 0"):
        GgufModel(variant("qwen35", tensors={"blk.0.ssm_a": [0.5] * 8})).load()


@pytest.mark.parametrize("name", ["blk.1.attn_v.weight", "output_norm.weight"])
def test_numbers_that_are_not_finite(files, saved, whole, name):
    at = read_header(files / "llama.gguf").tensors[name].offset
    with pytest.raises(VkcoreError, match=f"damaged: {name}"):
        load_model(saved(whole[:at] + b"\xff" * 4 + whole[at + 4 :]))


def test_parts_that_are_missing_or_misnamed(refused, files, tmp_path):
    first, second, third = (shutil.copy(path, tmp_path) for path in sorted(files.glob("split-*")))
    refused(shutil.copy(first, tmp_path / "alone.gguf"), "part 1 of 3, which its name does not say")
    shutil.move(third, second)
    refused(first, "00003-of-00003.gguf is missing")
    shutil.copy(second, third)
    refused(first, "00002-of-00003.gguf is part 3 of 3")


@pytest.mark.parametrize("load", [load_model, load_codec])
def test_a_path_that_is_no_file(tmp_path, load):
    for path in (tmp_path / "absent.gguf", tmp_path):
        with pytest.raises(VkcoreError, match="Cannot read"):
            load(path)
