"""Writes a Llama shape as a GGUF file with random weights, for vkcore and llama.cpp to run alike. Needs `gguf`."""

from functools import cache
from pathlib import Path

import numpy as np
from llama_shapes import Shape

KINDS = ("Q4_0", "Q4_K_M", "Q8_0")
# For each type: where a block's float16 factors lie, and their sizes, which give random blocks a spread of about 1.
_FACTORS = {"Q4_0": {0: 1 / 4.6}, "Q8_0": {0: 1 / 74}, "Q4_K": {0: 1 / 257, 2: 7.5 / 257}, "Q6_K": {208: 1 / 1370}}
_SPREAD = 0.5  # of a projection's results, for inputs with a spread of 1
_POOL = 131_071  # blocks


def fits(shape: Shape, kind: str) -> bool:
    """The K types have blocks of 256 weights."""
    return kind != "Q4_K_M" or shape.dim % 256 == shape.hidden % 256 == 0


def type_of(shape: Shape, kind: str, name: str, layer: int = 0) -> str:
    """Q4_K_M mixes types as llama-quantize does. In the other kinds every matrix has the one type, the head too."""
    if kind != "Q4_K_M":
        return kind
    eighth = shape.layers // 8
    gets_more = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    is_head = name == ("token_embd" if shape.tied else "output")
    return "Q6_K" if is_head or (gets_more and name in ("attn_v", "ffn_down")) else "Q4_K"


def write_model(shape: Shape, kind: str, path: Path) -> None:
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

    @cache
    def pool(name: str, cols: int) -> np.ndarray:
        """Random blocks. The matrices are overlapping windows on them, so that writing needs little memory."""
        weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        blocks, signs = rng.integers(256, size=(_POOL, length), dtype=np.uint8), rng.choice([-1, 1], (_POOL, 1))
        for at, factor in _FACTORS[name].items():
            blocks[:, at : at + 2] = (signs * factor * _SPREAD / cols**0.5).astype(np.float16).view(np.uint8)
        most_rows = max(shape.vocab, shape.hidden) if cols == shape.dim else shape.dim
        return np.tile(blocks, (most_rows * cols // weights // _POOL + 2, 1))

    def matrix(name: str, rows: int, cols: int, layer: int | None = None) -> None:
        stored = gguf.GGMLQuantizationType[type_of(shape, kind, name, layer or 0)]
        count = rows * cols // gguf.GGML_QUANT_SIZES[stored][0]
        blocks = pool(stored.name, cols)[rng.integers(_POOL) :][:count]
        prefix = "" if layer is None else f"blk.{layer}."
        out.add_tensor(f"{prefix}{name}.weight", blocks.reshape(rows, -1), raw_dtype=stored)

    def norm(name: str) -> None:
        out.add_tensor(f"{name}.weight", np.ones(shape.dim, np.float32))

    kv_dim = shape.dim // shape.heads * shape.kv_heads
    matrix("token_embd", shape.vocab, shape.dim)
    norm("output_norm")
    if not shape.tied:
        matrix("output", shape.vocab, shape.dim)
    for layer in range(shape.layers):
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
        for name, rows, cols in (
            ("attn_q", shape.dim, shape.dim),
            ("attn_k", kv_dim, shape.dim),
            ("attn_v", kv_dim, shape.dim),
            ("attn_output", shape.dim, shape.dim),
            ("ffn_gate", shape.hidden, shape.dim),
            ("ffn_up", shape.hidden, shape.dim),
            ("ffn_down", shape.dim, shape.hidden),
        ):
            matrix(name, rows, cols, layer)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
