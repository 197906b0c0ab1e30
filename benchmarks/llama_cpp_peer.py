"""Times llama.cpp's Vulkan backend on a Llama shape with random Q4_0 weights. Needs `llama-bench` and `gguf`."""

import json
import statistics
import subprocess
from collections.abc import Collection
from pathlib import Path

import numpy as np
from llama_shapes import Shape

Work = tuple[int, int, int]


def write_model(shape: Shape, path: Path) -> None:
    """Every matrix, the output head too, is Q4_0: groups of 32 with one fp16 scale, 4.5 bits a weight."""
    import gguf

    rng = np.random.default_rng(0)
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(8192)
    out.add_embedding_length(shape.dim)
    out.add_feed_forward_length(shape.hidden)
    out.add_block_count(shape.layers)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_rope_dimension_count(shape.dim // shape.heads)
    out.add_vocab_size(shape.vocab)
    out.add_tokenizer_model("none")

    def matrix(name: str, rows: int, cols: int) -> None:
        count = rows * cols // 32
        blocks = np.frombuffer(bytearray(rng.bytes(count * 18)), np.uint8).reshape(count, 18)
        scales = rng.choice([-0.1, 0.1], count) / cols**0.5
        blocks[:, :2] = scales.astype(np.float16).view(np.uint8).reshape(count, 2)
        out.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    def norm(name: str) -> None:
        out.add_tensor(f"{name}.weight", np.ones(shape.dim, np.float32))

    kv_dim = shape.dim // shape.heads * shape.kv_heads
    matrix("token_embd", shape.vocab, shape.dim)
    norm("output_norm")
    if not shape.tied:
        matrix("output", shape.vocab, shape.dim)
    for i in range(shape.layers):
        norm(f"blk.{i}.attn_norm")
        norm(f"blk.{i}.ffn_norm")
        for name, rows, cols in (
            ("attn_q", shape.dim, shape.dim),
            ("attn_k", kv_dim, shape.dim),
            ("attn_v", kv_dim, shape.dim),
            ("attn_output", shape.dim, shape.dim),
            ("ffn_gate", shape.hidden, shape.dim),
            ("ffn_up", shape.hidden, shape.dim),
            ("ffn_down", shape.dim, shape.hidden),
        ):
            matrix(f"blk.{i}.{name}", rows, cols)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def tokens_per_second(path: Path, works: Collection[Work], rounds: int, runs: int) -> dict[Work, float]:
    """The best round's median of each (prompt, new, depth), with flash attention on.

    Works of one depth alternate in one process, since its first round can be three times slower than the later ones.
    """
    rates: dict[Work, float] = {}
    for depth in {work[2] for work in works}:
        prompt, new = (max(work[part] for work in works if work[2] == depth) for part in (0, 1))
        rates |= _best_rates(path, ["-p", str(prompt), "-n", str(new), "-d", str(depth)], rounds, runs)
    return rates


def prompt_milliseconds(path: Path, lengths: list[int], runs: int) -> list[float]:
    """The time that a prompt of each length takes once llama.cpp is warm.

    llama-bench runs each length once before it times it. The whole list runs twice, and the better median counts.
    """
    rates = _best_rates(path, ["-p", ",".join(map(str, lengths)), "-n", "0"], 2, runs)
    return [1000 * length / rates[length, 0, 0] for length in lengths]


def _best_rates(path: Path, sizes: list[str], rounds: int, runs: int) -> dict[Work, float]:
    repeats = ["-r", str(runs), "-fa", ",".join("1" * rounds)]
    command = ["llama-bench", "-m", str(path), "-ngl", "99", "-o", "json", *sizes, *repeats]
    rates: dict[Work, float] = {}
    for row in json.loads(subprocess.run(command, check=True, capture_output=True).stdout):
        work = row["n_prompt"], row["n_gen"], row["n_depth"]
        rates[work] = max(rates.get(work, 0), statistics.median(row["samples_ts"]))
    return rates
