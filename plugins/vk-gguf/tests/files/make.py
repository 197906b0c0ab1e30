"""Makes the files in this folder. llama.cpp's programs must be on the PATH; these came from its build 9222.

Each model is random weights that llama-quantize then quantized. expected.json lists variants of them, with the token
ids that llama.cpp gives, and logits.npz holds llama.cpp's logits.
"""

import json
import re
import sys
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import tokenizers
from gguf import TokenType

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent), str(HERE.parents[3] / "benchmarks")]

import llama_cpp_tools as peer  # noqa: E402
from awkward_texts import TEXTS  # noqa: E402
from vk_gguf.word_splits import FAMILIES  # noqa: E402

from conftest import write, write_variant  # noqa: E402

PROMPT = "The quick brown fox jumps over the lazy dog, and 12 more."
MARKED = ["<|im_start|>user\n Hi <think>\n\n</think><|im_end|> \n<|im_end|>", " <|endoftext|> a<s> b</s> c<|im_end"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
ADDED = dict.fromkeys(("<|im_start|>", "<|im_end|>", "<|endoftext|>"), TokenType.CONTROL)
ADDED |= dict.fromkeys(("<think>", "</think>"), TokenType.USER_DEFINED)
TYPES = "q4_0 q4_1 q5_0 q5_1 q8_0 q4_K q5_K q6_K iq4_nl iq4_xs mxfp4 q2_K q3_K iq3_s tq1_0 tq2_0 f16 bf16 f32"
# At these characters llama.cpp's patterns depart from the models' own, which vk-gguf follows.
MARKS = "".join(sorted({letter for text in TEXTS for letter in text if unicodedata.category(letter)[0] == "M"}))
SKIPPED = {"tekken": MARKS, "gpt-4o": MARKS, "llama4": MARKS, "deepseek-coder": "\N{EM SPACE}"}
rng = np.random.default_rng(0)


def vocabulary(model, size):
    """Its merges cross the borders of words, so that cutting a text wrongly shows in the ids."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    is_bytes, texts = model == "gpt2", TEXTS
    if is_bytes:
        trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    else:  # other characters are left to the tokens for bytes
        texts = [part for text in TEXTS for part in re.findall("[ -~\u0430-\u044f]+", text)]
        trained.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet() if is_bytes else []
    options = {"vocab_size": size, "initial_alphabet": alphabet, "max_token_length": 5, "show_progress": False}
    trained.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    found = json.loads(trained.to_str())["model"]
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {} if is_bytes else {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    # No merge makes "zebra". Llama 2 gives all its runs of spaces one score, below every other.
    extra = ["Ġzebra"] if is_bytes else ["▁" * length for length in range(2, 9)]
    kinds |= dict.fromkeys([*found["vocab"], *extra], TokenType.NORMAL) | ADDED
    keys = {"model": model, "tokens": list(kinds), "token_type": list(map(int, kinds.values()))}
    if is_bytes:
        keys |= {"pre": "llama-bpe", "merges": list(map(" ".join, found["merges"]))}
    else:
        keys["scores"] = [-1e9 if token in extra else -float(index) for index, token in enumerate(kinds)]
    keys |= {"bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": TEMPLATE}


def write_random(path, arch, vocab, *, width=64, heads=4, head=16, layers=2, tied=True, keys=None):
    def matrix(rows, depth, gain=1.0):
        return rng.normal(0, gain * depth**-0.5, (rows, depth))

    def norm(size=width):
        return rng.uniform(0.5, 1.5, size)

    count, q, kv, inner = len(vocab["tokenizer.ggml.tokens"]), heads * head, heads // 2 * head, 32
    weights = {"token_embd": matrix(count, width, 0.5), "output_norm": norm()}
    weights |= {} if tied else {"output": matrix(count, width, 3)}
    biases = {}
    for layer in range(layers):
        own = {"attn_norm": norm(), "ffn_norm": norm(), "attn_output": matrix(width, q)}
        own["ffn_down"] = matrix(width, inner)
        if arch == "phi3":
            own |= {"attn_qkv": matrix(q + 2 * kv, width), "ffn_up": matrix(2 * inner, width)}
        else:
            rows = {"attn_q": q, "attn_k": kv, "attn_v": kv, "ffn_gate": inner, "ffn_up": inner}
            own |= {name: matrix(size, width) for name, size in rows.items()}
        if arch in ("qwen3", "gemma3"):
            own |= {"attn_q_norm": norm(head), "attn_k_norm": norm(head)}
        if arch in ("gemma2", "gemma3"):
            own |= {"post_attention_norm": norm() / 3, "post_ffw_norm": norm() / 3}
        if arch == "qwen2":
            biases |= {f"blk.{layer}.attn_{x}.bias": rng.normal(0, 0.5, len(own[f"attn_{x}"])) for x in "qkv"}
        weights |= {f"blk.{layer}.{name}": weight for name, weight in own.items()}
    sizes = {"context_length": 256, "embedding_length": width, "feed_forward_length": inner, "block_count": layers}
    sizes |= {"attention.head_count": heads, "attention.head_count_kv": heads // 2}
    sizes |= {"attention.key_length": head, "attention.value_length": head, "rope.freq_base": 500.0}
    sizes |= {"attention.layer_norm_rms_epsilon": 1e-3} | (keys or {})
    all_keys = {"general.architecture": arch} | {f"*.{key}": value for key, value in sizes.items()} | vocab
    return write(path, all_keys, {f"{name}.weight": weight for name, weight in weights.items()} | biases)


def make_models(source):
    bpe, spm = vocabulary("gpt2", 300), vocabulary("llama", 130)
    window = {"attention.sliding_window": 6}
    caps = {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}
    for arch, vocab, kind, options in [
        ("llama", bpe, "Q4_0", {"tied": False}),
        ("qwen2", bpe, "Q4_1", {}),
        ("qwen3", bpe, "Q5_0", {"head": 32}),
        ("gemma2", spm, "Q5_1", {"head": 32, "keys": window | caps}),
        ("gemma3", spm, "IQ4_NL", {"head": 32, "keys": window}),
        ("phi3", spm, "Q8_0", {"tied": False}),
    ]:
        peer.quantize(write_random(source, arch, vocab, **options), HERE / f"{arch}.gguf", kind)
    write_random(source, "llama", bpe, width=256, heads=2, layers=4)
    places = [rf"blk\.{i}\.{name}\." for i in range(4) for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up")]
    flags = [f"{place}={kind}" for place, kind in zip(places, TYPES.split(), strict=False)]
    peer.quantize(source, HERE / "types.gguf", "Q4_K_M", *(word for flag in flags for word in ("--tensor-type", flag)))
    peer.run("llama-gguf-split", "--split-max-tensors", 8, HERE / "llama.gguf", HERE / "split")
    for model, size in (("gpt2", 1100), ("llama", 500)):
        write_random(source, "llama", vocabulary(model, size), width=32, heads=2, layers=1)
        peer.quantize(source, HERE / f"words-{model}.gguf", "Q4_0", "--pure")


def make_mixtures(source):
    """Each is one of the dense models, with experts in place of its feed-forward layers."""
    own_rng, experts, width, inner = np.random.default_rng(1), 4, 64, 32

    def matrix(*shape):
        return own_rng.normal(0, shape[-1] ** -0.5, shape)

    for name, arch, dense, kind in [
        ("mixtral", "llama", "llama", "Q4_0"),
        ("qwen2moe", "qwen2moe", "qwen2", "Q5_1"),
        ("qwen3moe", "qwen3moe", "qwen3", "Q8_0"),
        ("gpt-oss", "gpt-oss", "qwen2", "MXFP4_MOE"),
    ]:
        keys = {"general.architecture": arch, "*.expert_count": experts, "*.expert_used_count": 2}
        keys |= {} if arch == "llama" else {"*.expert_feed_forward_length": inner}
        keys |= {"*.attention.sliding_window": 6} if arch == "gpt-oss" else {}
        tensors = {"output.weight": 3 * matrix(309, width)}
        for layer in range(2):
            own = {"ffn_gate_inp.weight": matrix(experts, width)}
            for part, shape in {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}.items():
                own |= {f"ffn_{part}.weight": None, f"ffn_{part}_exps.weight": matrix(experts, *shape)}
                if arch == "qwen2moe":
                    own |= {f"ffn_{part}_shexp.weight": matrix(*shape), "ffn_gate_inp_shexp.weight": matrix(width)}
                if arch == "gpt-oss":  # These are large enough to reach the clamps.
                    own[f"ffn_{part}_exps.bias"] = own_rng.normal(0, 0.5 if part == "down" else 4, (experts, shape[0]))
            if arch == "gpt-oss":
                own |= {
                    "ffn_gate_inp.bias": matrix(experts),
                    "attn_output.bias": matrix(width),
                    "ffn_norm.weight": None,
                }
                own |= {"attn_sinks.weight": matrix(4), "post_attention_norm.weight": 1 + matrix(width)}
            tensors |= {f"blk.{layer}.{part}": tensor for part, tensor in own.items()}
        peer.quantize(write_variant(source, dense, keys, tensors), HERE / f"{name}.gguf", kind, "--allow-requantize")


def make_hybrids(source):
    """Qwen 3's file, with the gated delta rule in its first layer. Two heads of keys serve six or eight of values."""
    own_rng, width = np.random.default_rng(2), 64

    def matrix(*shape):
        return own_rng.normal(0, shape[-1] ** -0.5, shape)

    for name, arch, base, heads, flags in [
        ("qwen35", "qwen35", "qwen3", 8, ["--tensor-type", "ssm_out=q4_K"]),  # One block then holds all the heads.
        ("qwen35moe", "qwen35moe", "qwen3moe", 6, ["--tensor-type", "ssm_out=f16"]),
        ("qwen3next", "qwen3next", "qwen3moe", 6, []),
        ("qwen3next-joined", "qwen3next", "qwen3moe", 6, []),
    ]:
        values, channels = 32 * heads, 128 + 32 * heads
        sizes = {"conv_kernel": 4, "state_size": 32, "group_count": 2, "time_step_rank": heads, "inner_size": values}
        keys = {"general.architecture": arch, "*.full_attention_interval": 2, "*.rope.dimension_count": 16}
        keys |= {f"*.ssm.{key}": value for key, value in sizes.items()}
        keys |= {} if arch == "qwen3next" else {"*.rope.dimension_sections": [3, 3, 2, 0]}
        keys |= {"*.feed_forward_length": None} if arch == "qwen35moe" else {}
        keys |= {} if arch == "qwen35" else {"*.expert_shared_feed_forward_length": 32}
        rows = {"ssm_in": channels + values} if "joined" in name else {"attn_qkv": channels, "attn_gate": values}
        rows |= {"ssm_ba": 2 * heads} if arch == "qwen3next" else {"ssm_alpha": heads, "ssm_beta": heads}
        first = {part: matrix(count, width) for part, count in rows.items()}
        first |= dict.fromkeys(f"attn_{part}" for part in ("q", "k", "v", "output", "q_norm", "k_norm"))
        first |= {"ssm_conv1d": matrix(channels, 4), "ssm_norm": 1 + matrix(32), "ssm_out": matrix(width, values)}
        tensors = {"blk.0.ssm_a": -own_rng.uniform(0.02, 0.5, heads), "blk.0.ssm_dt.bias": matrix(heads)}
        for layer, own in enumerate([first, {"attn_q": matrix(256, width)}]):
            own |= {"ffn_norm": None, "post_attention_norm": 1 + matrix(width)}
            if arch != "qwen35":
                own |= {"ffn_gate_shexp": matrix(32, width), "ffn_up_shexp": matrix(32, width)}
                own |= {"ffn_down_shexp": matrix(width, 32), "ffn_gate_inp_shexp": matrix(width)}
            tensors |= {f"blk.{layer}.{part}.weight": tensor for part, tensor in own.items()}
        write_variant(source, base, keys, tensors)
        peer.quantize(source, HERE / f"{name}.gguf", "Q4_0", "--allow-requantize", *flags)


def model_cases():
    def divisors(count, most):
        return np.linspace(1, most, count).round(2).tolist()

    def scaling(kind, **more):
        return {f"*.rope.scaling.{key}": value for key, value in {"type": kind, "factor": 4.0, **more}.items()}

    longrope = {"*.rope.scaling.original_context_length": 256, "*.context_length": 1024}
    longrope |= {"*.rope.scaling.attn_factor": 1.2, "*.rope.dimension_count": 12}
    factors = {"rope_factors_short.weight": divisors(6, 3), "rope_factors_long.weight": divisors(6, 9)}
    rows = {"attn_q": 64, "attn_k": 32, "attn_v": 32, "attn_output": 64, "ffn_gate": 32, "ffn_up": 32, "ffn_down": 64}
    biases = {f"blk.{i}.{x}.bias": rng.normal(0, 0.5, n).round(1).tolist() for i in (0, 1) for x, n in rows.items()}
    cases = {name: {"file": name} for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "types")}
    cases |= {name: {"file": name} for name in ("mixtral", "qwen2moe", "qwen3moe", "gpt-oss")}
    cases |= {name: {"file": name} for name in ("qwen35", "qwen35moe", "qwen3next", "qwen3next-joined")}
    return cases | {
        "llama-3": {"file": "llama", "tensors": {"rope_freqs.weight": divisors(8, 8)}},
        "llama-tied": {"file": "llama", "tensors": {"output.weight": None}},
        "llama-linear": {"file": "llama", "keys": scaling("linear")},
        "llama-old-linear": {"file": "llama", "keys": {"*.rope.scale_linear": 2.0}},
        "llama-unscaled": {"file": "llama", "keys": scaling("none") | {"*.rope.freq_base": None}},
        "llama-biases": {"file": "llama", "tensors": biases},
        "mistral3": {"file": "llama", "keys": {"general.architecture": "mistral3"}},
        "qwen2-yarn": {"file": "qwen2", "keys": scaling("yarn", original_context_length=64)},
        "qwen3-yarn": {"file": "qwen3", "keys": scaling("yarn", original_context_length=64, attn_factor=1.2)},
        "gemma": {"file": "llama", "keys": {"general.architecture": "gemma"}, "tensors": {"output.weight": None}},
        "gemma2-27b": {"file": "gemma2", "layers": 46},
        "gemma3": {"file": "gemma3", "layers": 6},  # llama.cpp needs a layer that does not slide
        "gemma3-4b": {"file": "gemma3", "layers": 7, "keys": scaling("linear")},
        "gemma3-27b": {"file": "gemma3", "layers": 62},
        "gemma3-period": {
            "file": "gemma3",
            "keys": {"*.attention.sliding_window_pattern": 2, "*.rope.freq_base_swa": 50.0},
        },
        "gemma3-no-window": {
            "file": "gemma3",
            "keys": {"*.attention.sliding_window": None, "*.final_logit_softcapping": 2.0},
        },
        "phi3-longrope": {"file": "phi3", "keys": longrope, "tensors": factors},
        "qwen35-yarn": {"file": "qwen35", "keys": scaling("yarn", original_context_length=64)},
    }


def tokenizer_cases():
    cases = {name: {"file": "words-gpt2", "keys": {"tokenizer.ggml.pre": name}} for name in FAMILIES}
    return cases | {
        "sentencepiece": {"file": "words-llama", "keys": {"tokenizer.ggml.add_eos_token": True}},
        "gemma": {"file": "words-llama", "keys": {"tokenizer.ggml.add_space_prefix": False}},
        "phi-3": {"file": "words-llama", "keys": {"general.name": "Phi3", "tokenizer.ggml.add_bos_token": False}},
    }


def main(scratch):
    make_models(scratch)
    make_mixtures(scratch)
    make_hybrids(scratch)
    models, words, logits = {}, {}, {}
    for name, case in model_cases().items():
        ids, logits[name] = peer.last_logits(write_variant(scratch, **case), PROMPT, exact=True)
        models[name] = {"name": name, "variant": case, "ids": ids}
    text = "\n".join([*TEXTS, *MARKED])
    for name, case in tokenizer_cases().items():
        skipped = SKIPPED.get(name, "")
        ids = peer.token_ids(write_variant(scratch, **case), text.translate(dict.fromkeys(map(ord, skipped))))
        words[name] = {"variant": case, "skipped": skipped, "ids": " ".join(map(str, ids))}
    np.savez_compressed(HERE / "logits.npz", **logits)
    found = json.dumps({"prompt": PROMPT, "text": text, "model_case": models, "tokenizer_case": words})
    (HERE / "expected.json").write_text(re.sub(r' ("[\w-]+": \{"(name|variant)")', r"\n\1", found) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "scratch.gguf"))
