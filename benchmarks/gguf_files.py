"""Writes a shape as a GGUF file with random weights, for vkcore and llama.cpp to run alike. Needs `gguf`."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from decoder_shapes import (
    EPS,
    POOL_ROWS,
    POSITIONS,
    SPREAD,
    Shape,
    empty_model,
    generator,
    is_float,
    picked_rows,
    stack_rows,
    stored_floats,
)

KINDS = ("Q4_0", "Q4_K_M", "Q8_0")
# For each type: where a block's float16 factors lie, and their sizes, which give random blocks a spread of about 1.
_FACTORS = {"Q4_0": {0: 1 / 4.6}, "Q8_0": {0: 1 / 74}, "Q4_K": {0: 1 / 257, 2: 7.5 / 257}, "Q6_K": {208: 1 / 1370}}
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3, "gemma3_text": gguf.MODEL_ARCH.GEMMA3}
_ARCHITECTURES |= {"qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE, "qwen3_5_text": gguf.MODEL_ARCH.QWEN35}


def fits(shape: Shape, kind: str) -> bool:
    """The K types have blocks of 256 weights."""
    return kind != "Q4_K_M" or shape.dim % 256 == shape.hidden % 256 == 0


def type_of(shape: Shape, kind: str, name: str) -> str:
    """Q4_K_M mixes types as llama-quantize does. In the other kinds every matrix has the one type, the head too."""
    if kind != "Q4_K_M":
        return kind
    if ".v_proj." in name or ".down_proj" in name:
        layer, eighth = int(name.split(".")[2]), shape.layers // 8
        gets_more = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    else:
        gets_more = shape.is_head(name)
    return "Q6_K" if gets_more else "Q4_K"


@cache
def stored_pool(stored: str, cols: int) -> np.ndarray:
    """Rows of random blocks, as bytes."""
    weights, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[stored]]
    rng, count = generator(f"{stored} {cols}"), POOL_ROWS * cols // weights
    blocks, signs = rng.integers(256, size=(count, length), dtype=np.uint8), rng.choice([-1, 1], (count, 1))
    for at, factor in _FACTORS[stored].items():
        blocks[:, at : at + 2] = (signs * factor * SPREAD / cols**0.5).astype(np.float16).view(np.uint8)
    return blocks.reshape(POOL_ROWS, -1)


@cache
def widened_pool(stored: str, cols: int) -> np.ndarray:
    """The floats that those rows stand for, according to llama.cpp's own package."""
    return gguf.quants.dequantize(stored_pool(stored, cols), gguf.GGMLQuantizationType[stored])


def _tensors(shape: Shape, kind: str, model: Any) -> Iterator[tuple[str, str, np.ndarray, np.ndarray]]:
    """Each tensor's name and type in the file, an array, and which of that array's rows the tensor has."""
    names = gguf.TensorNameMap(_ARCHITECTURES[shape.model_type], shape.layers)
    for name, weight in model.named_parameters():
        stored_name = names.get_name(name.replace(".dt_bias", ".dt_proj.bias"), try_suffixes=[".weight", ".bias"])
        if is_float(name, weight):
            yield stored_name, "F32", stored_floats(shape, name, weight.shape), np.arange(len(weight))
            continue
        stored = type_of(shape, kind, name)
        pool = stored_pool(stored, weight.shape[-1])
        if weight.ndim == 3:  # The file has a tensor for each half of the experts' `gate_up_proj`.
            layer, parts = name.split(".")[2], name.split(".")[-1].split("_")[:-1]
            for part, rows in zip(parts, np.split(stack_rows(name, weight.shape), len(parts), 1), strict=True):
                yield f"blk.{layer}.ffn_{part}_exps.weight", stored, pool, rows
            continue
        rows = picked_rows(name, len(weight))
        if shape.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            rows = rows.reshape(-1, 2, shape.head_size // 2).swapaxes(1, 2).reshape(-1)  # Rows that rotate together.
        yield stored_name, stored, pool, rows


def _add_delta_keys(out: gguf.GGUFWriter, config: Any) -> None:
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    out.add_ssm_state_size(config.linear_key_head_dim)
    out.add_ssm_group_count(config.linear_num_key_heads)
    out.add_ssm_time_step_rank(config.linear_num_value_heads)
    out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)


def _add_tokenizer(out: gguf.GGUFWriter, vocab: int) -> None:
    """Servers need one. Past a few special tokens and the bytes of ASCII, each token is a made-up word."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(128)}
    tokens |= {f"\N{LOWER ONE EIGHTH BLOCK}w{number}": kinds.NORMAL for number in range(vocab - len(tokens))}
    out.add_tokenizer_model("llama")
    out.add_token_list(list(tokens))
    out.add_token_scores([0.0] * vocab)
    out.add_token_types(list(tokens.values()))


def write_model(shape: Shape, kind: str, path: Path) -> None:
    architecture, model = _ARCHITECTURES[shape.model_type], empty_model(shape)
    out = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    out.add_context_length(POSITIONS)
    out.add_embedding_length(shape.dim)
    out.add_feed_forward_length(shape.hidden)
    out.add_block_count(shape.layers)
    out.add_head_count(shape.heads)
    out.add_head_count_kv(shape.kv_heads)
    out.add_key_length(shape.head_size)
    out.add_value_length(shape.head_size)
    out.add_layer_norm_rms_eps(EPS)
    rope = model.config.rope_parameters
    out.add_rope_dimension_count(int(shape.head_size * rope.get("partial_rotary_factor", 1)))
    out.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    out.add_vocab_size(shape.vocab)
    _add_tokenizer(out, shape.vocab)
    if shape.window:
        out.add_sliding_window(shape.window)
    if shape.experts:
        out.add_expert_count(shape.experts)
        out.add_expert_used_count(shape.used_experts)
        out.add_expert_feed_forward_length(shape.hidden)
    if shape.delta_heads:
        _add_delta_keys(out, model.config)
    tensors = list(_tensors(shape, kind, model))
    for name, stored, source, rows in tensors:
        size, nbytes = (*rows.shape, *source.shape[1:]), rows.size * source[0].nbytes
        out.add_tensor_info(name, size, source.dtype, nbytes, gguf.GGMLQuantizationType[stored])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for *_, source, rows in tensors:  # Only one is in memory at a time.
        out.write_tensor_data(source[rows])
    out.close()
