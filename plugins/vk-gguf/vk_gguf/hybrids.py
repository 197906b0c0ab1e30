"""The layers of Qwen 3.5 and Qwen3-Next that use the gated delta rule: their keys, and how a file orders their heads.

Both become Transformers' Qwen 3.5, which computes the same for text, and keeps the projections apart as files do.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from gguf import Keys

from vk_gguf.header import Header, StoredTensor
from vk_gguf.metadata import CURE, Metadata
from vk_gguf.tensors import Piece
from vkcore import VkcoreError

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text")
_RECURRENT_LAYERS = "{arch}.attention.recurrent_layers"
_BLOCK = 32  # Packed columns can move only in runs of this many.


def without_draft_layers(header: Header) -> Header:
    """A file may end in layers that predict further tokens. They serve only to draft, and are left out."""
    layers, tensors = _own_layers(header.metadata), dict(header.tensors)
    for name in header.tensors:
        match = re.match(r"blk\.(\d{1,8})\.", name, re.ASCII)
        if match and layers <= int(match[1]) < header.metadata.size(Keys.LLM.BLOCK_COUNT):
            del tensors[name]
    return Header(header.metadata, tensors)


def _own_layers(metadata: Metadata) -> int:
    count, drafting = metadata.size(Keys.LLM.BLOCK_COUNT), metadata.get(Keys.LLM.NEXTN_PREDICT_LAYERS, int, 0)
    if not 0 <= drafting < count:
        metadata.refuse(Keys.LLM.NEXTN_PREDICT_LAYERS, f"it has only {count} layers")
    return count - drafting


def hybrid_fields(metadata: Metadata) -> dict[str, Any]:
    """The fields of the config for these layers."""
    keys, layers = Keys.SSM, _own_layers(metadata)
    size, key_heads, heads = map(metadata.size, (keys.STATE_SIZE, keys.GROUP_COUNT, keys.TIME_STEP_RANK))
    if heads % key_heads:
        metadata.refuse(keys.GROUP_COUNT, f"that does not divide its {heads} heads of values")
    if size % _BLOCK:
        metadata.refuse(keys.STATE_SIZE, f"it must be a multiple of {_BLOCK}")
    metadata.expect(keys.INNER_SIZE, heads * size)
    period, count = metadata.size(Keys.LLM.FULL_ATTENTION_INTERVAL, 4), metadata.size(Keys.LLM.BLOCK_COUNT)
    recurs = metadata.array(_RECURRENT_LAYERS, (bool, int), count, [(layer + 1) % period for layer in range(count)])
    return {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurs[:layers]],
        "linear_conv_kernel_dim": metadata.size(keys.CONV_KERNEL),
        "linear_key_head_dim": size,
        "linear_value_head_dim": size,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": heads,
    }


def find_pieces(header: Header, config: Any, tiles_heads: bool) -> dict[str, Piece]:
    """The parameters of these layers that the file has, by their keys in the model's `state_dict`."""
    pieces: dict[str, Piece] = {}
    for layer, kind in enumerate(config.layer_types):
        prefix = f"blk.{layer}."
        own = {name.removeprefix(prefix): tensor for name, tensor in header.tensors.items() if name.startswith(prefix)}
        if kind == "linear_attention":
            found = _layer_pieces(own, config, tiles_heads)
            pieces |= {f"model.layers.{layer}.linear_attn.{name}": piece for name, piece in found.items()}
    return pieces


def _layer_pieces(tensors: dict[str, StoredTensor], config: Any, tiles_heads: bool) -> dict[str, Piece]:
    key_heads, count, size = config.linear_num_key_heads, config.linear_num_value_heads, config.linear_key_head_dim
    width, key_rows, value_rows, sharing = config.hidden_size, 2 * key_heads * size, count * size, count // key_heads
    shapes = {
        "attn_qkv.weight": (key_rows + value_rows, width),
        "attn_gate.weight": (value_rows, width),
        "ssm_in.weight": (key_rows + 2 * value_rows, width),
        "ssm_beta.weight": (count, width),
        "ssm_alpha.weight": (count, width),
        "ssm_ba.weight": (2 * count, width),
        "ssm_conv1d.weight": (key_rows + value_rows, config.linear_conv_kernel_dim),
        "ssm_a": (count,),
        "ssm_dt.bias": (count,),
        "ssm_out.weight": (width, value_rows),
    }
    tensors = {name: tensor for name, tensor in tensors.items() if name in shapes}
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise VkcoreError(
                f"{tensor.path} is damaged: {tensor.name} has the shape {list(tensor.shape)}, "
                f"not {list(shapes[name])}. {CURE}"
            )
    if not tensors.keys() & {"attn_qkv.weight", "ssm_in.weight"}:  # Only these show that the sizes are real.
        return {}

    heads = np.arange(count).reshape(sharing, key_heads).T.reshape(-1) if tiles_heads else np.arange(count)
    values = (heads[:, None] * size + np.arange(size)).reshape(-1)
    channels = np.concatenate([np.arange(key_rows), key_rows + values])
    # Qwen3-Next joins b and a, and in its first files q, k, v and z. Each head of keys has its rows of all in turn.
    b, a = _dealt(key_heads, [sharing, sharing])
    *qkv, z = _dealt(key_heads, [size, size, sharing * size, sharing * size])
    choices = {
        "in_proj_qkv.weight": {"attn_qkv.weight": channels, "ssm_in.weight": np.concatenate(qkv)},
        "in_proj_z.weight": {"attn_gate.weight": values, "ssm_in.weight": z},
        "in_proj_b.weight": {"ssm_beta.weight": heads, "ssm_ba.weight": b},
        "in_proj_a.weight": {"ssm_alpha.weight": heads, "ssm_ba.weight": a},
        "conv1d.weight": {"ssm_conv1d.weight": channels},
        "A_log": {"ssm_a": heads},
        "dt_bias": {"ssm_dt.bias": heads},
    }
    pieces = {
        key: Piece(tensors[name], rows)
        for key, some in choices.items()
        for name, rows in some.items()
        if name in tensors
    }
    if out := tensors.get("ssm_out.weight"):
        pieces["out_proj.weight"] = Piece(out, column_runs=heads if tiles_heads and 1 < sharing < count else None)
    return pieces


def _dealt(turns: int, counts: list[int]) -> list[np.ndarray]:
    """The rows of each part of a matrix in which the parts take turns, each with its count of rows."""
    rows = np.arange(turns * sum(counts)).reshape(turns, -1)
    return [part.reshape(-1) for part in np.split(rows, np.cumsum(counts)[:-1], 1)]


def log_of_rates(tensor: StoredTensor, rates: np.ndarray) -> np.ndarray:
    """The file holds -exp(w) for the parameter w."""
    if (rates > 0).any():
        raise VkcoreError(f"{tensor.path} is damaged: {tensor.name} holds rates of decay that are above 0. {CURE}")
    return np.log(np.maximum(-rates, np.finfo(np.float32).tiny))
