"""Makes a config of Transformers from a file's header. A key that might matter and is not understood is refused."""

from __future__ import annotations

from typing import Any

import transformers
from gguf import Keys
from vk_llm.errors import failing_as

from vk_gguf import hybrids
from vk_gguf.experts import expert_fields
from vk_gguf.header import Header
from vk_gguf.metadata import CURE, Metadata
from vk_gguf.rotary import DEFAULT_BASE, rope_parameters
from vkcore import VkcoreError

# With these values, the keys change nothing.
_NEUTRAL = {
    Keys.LLM.EXPERT_GROUP_COUNT: 0,
    Keys.LLM.EXPERT_GROUP_USED_COUNT: 0,
    Keys.LLM.POOLING_TYPE: 0,
    Keys.LLM.TENSOR_DATA_LAYOUT: "Meta AI original pth",
    Keys.Attention.CAUSAL: True,
    Keys.Attention.MAX_ALIBI_BIAS: 0,
    Keys.Attention.CLAMP_KQV: 0,
}
# Gemma's 27B models scale attention by another size than the rest. No key says so, and their depth gives them away.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}

_MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss")


def config_of(header: Header, model_type: str) -> Any:
    metadata = header.metadata
    for key, value in _NEUTRAL.items():
        metadata.expect(key, value)
    fields = _common_fields(header)
    fields["rope_parameters"] = rope_parameters(header, model_type, fields["head_dim"])
    if model_type == "llama" and metadata.raw(Keys.LLM.EXPERT_COUNT):
        model_type, fields["sliding_window"] = "mixtral", _window(metadata)
    if model_type == "qwen3_5_moe_text":  # It has no dense layers, so a file need not state their width.
        metadata.raw(Keys.LLM.FEED_FORWARD_LENGTH)
    else:
        fields["intermediate_size"] = metadata.size(Keys.LLM.FEED_FORWARD_LENGTH)
    if model_type in _MIXTURES:
        fields |= expert_fields(header, model_type, fields.get("intermediate_size", 1))
    else:
        metadata.expect(Keys.LLM.EXPERT_COUNT, 0)
        metadata.expect(Keys.LLM.EXPERT_USED_COUNT, 0)
    if model_type in _LAYERS_OF_27B:
        fields |= _gemma_fields(metadata, model_type, fields)
    elif model_type in hybrids.MODEL_TYPES:
        fields |= hybrids.hybrid_fields(metadata)
    elif model_type == "phi3":
        fields["sliding_window"] = _window(metadata)
        context = fields["max_position_embeddings"]
        fields["original_max_position_embeddings"] = metadata.size(Keys.Rope.SCALING_ORIG_CTX_LEN, context)
    elif model_type == "llama" and (window := _window(metadata)):
        model_type, fields["sliding_window"] = "mistral", window
    elif model_type in ("llama", "qwen3"):
        fields["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
        fields["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    elif model_type == "gpt_oss":
        fields |= _gpt_oss_fields(metadata, fields)
    elif model_type in ("qwen2", "qwen2_moe"):
        metadata.raw(Keys.LLM.USE_PARALLEL_RESIDUAL)  # old converters set it for Qwen 1.5, which has no such thing
    metadata.refuse_unread("{arch}.")
    with failing_as(f"{metadata.name} describes a model that Transformers cannot build", CURE):
        return transformers.AutoConfig.for_model(model_type, **fields)


def _common_fields(header: Header) -> dict[str, Any]:
    metadata, embedding = header.metadata, header.tensors.get("token_embd.weight")
    if embedding is None:
        raise VkcoreError(f"{metadata.name} holds no language model: it lacks token_embd.weight. {CURE}")
    width, layers = metadata.size(Keys.LLM.EMBEDDING_LENGTH), metadata.size(Keys.LLM.BLOCK_COUNT)
    heads = metadata.size(Keys.Attention.HEAD_COUNT)
    kv_heads = metadata.size(Keys.Attention.HEAD_COUNT_KV, heads)
    head_size = metadata.size(Keys.Attention.KEY_LENGTH, width // heads)
    if layers > len(header.tensors):
        metadata.refuse(Keys.LLM.BLOCK_COUNT, f"it holds only {len(header.tensors)} tensors")
    if heads % kv_heads:
        metadata.refuse(Keys.Attention.HEAD_COUNT_KV, f"that does not divide its {heads} heads")
    if not head_size or head_size % 2:
        metadata.refuse(Keys.Attention.HEAD_COUNT, f"heads of the size {head_size} cannot be rotated")
    metadata.expect(Keys.Attention.VALUE_LENGTH, head_size)
    metadata.raw(Keys.LLM.VOCAB_SIZE)  # the embedding tells, and is sometimes padded
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": metadata.size(Keys.LLM.CONTEXT_LENGTH),
        "rms_norm_eps": metadata.positive(Keys.Attention.LAYERNORM_RMS_EPS),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        # The codec knows the special tokens. The defaults of Transformers may lie outside this vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _gemma_fields(metadata: Metadata, model_type: str, common: dict[str, Any]) -> dict[str, Any]:
    layers, is_second = common["num_hidden_layers"], model_type == "gemma2"
    window = _window(metadata) or (4096 if is_second else None)
    slides = _sliding_layers(metadata, layers, 2 if is_second else 6) if window else [False] * layers
    is_27b = layers == _LAYERS_OF_27B[model_type]
    scalar = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    final_cap = metadata.get(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, float, 30.0 if is_second else 0)
    fields = {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": final_cap or None,
    }
    if is_second:
        metadata.expect(Keys.Rope.FREQ_BASE_SWA, common["rope_parameters"]["rope_theta"])
        cap = metadata.positive(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, 50.0)
        # SDPA leaves the cap out, so the choice is not left to Transformers.
        return fields | {"attn_logit_softcapping": cap, "attn_implementation": "eager"}
    local = {"rope_type": "default", "rope_theta": metadata.positive(Keys.Rope.FREQ_BASE_SWA, DEFAULT_BASE)}
    return fields | {"rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local}}


def _gpt_oss_fields(metadata: Metadata, common: dict[str, Any]) -> dict[str, Any]:
    slides, rope = _sliding_layers(metadata, common["num_hidden_layers"], 2), common["rope_parameters"]
    return {
        "sliding_window": metadata.size(Keys.Attention.SLIDING_WINDOW),
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        # The published models do not round the ends of YaRN's ramp. No key says so, and llama.cpp does round them.
        "rope_parameters": rope | ({"truncate": False} if rope["rope_type"] == "yarn" else {}),
    }


def _window(metadata: Metadata) -> int | None:
    key = Keys.Attention.SLIDING_WINDOW
    return metadata.size(key) if metadata.raw(key) else None


def _sliding_layers(metadata: Metadata, layers: int, usual_period: int) -> list[bool]:
    """The file has a flag for each layer, or a period whose last layer sees the whole context."""
    key = Keys.Attention.SLIDING_WINDOW_PATTERN
    if isinstance(metadata.raw(key), list):
        return metadata.array(key, (bool, int), layers)
    period = metadata.size(key, usual_period)
    return [(layer + 1) % period != 0 for layer in range(layers)]
