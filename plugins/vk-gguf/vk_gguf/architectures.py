"""How each architecture of llama.cpp maps to a model of Transformers. Most of it is convention that no file states."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gguf import Keys

from vk_gguf.metadata import Metadata
from vkcore import VkcoreError

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GPT_OSS = {"post_attention_norm": "post_attention_layernorm", "ffn_gate_inp": "mlp.router"}
_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_HYBRID = {"post_attention_norm": "post_attention_layernorm", "ssm_norm": "linear_attn.norm"}
_NAME = re.compile(r"(?:blk\.(0|[1-9]\d*)\.)?(\w+)\.(weight|bias)", re.ASCII)


@dataclass(frozen=True)
class Architecture:
    model_type: str  # in Transformers
    # The rows of Q and K that rotate together are neighbours. Transformers has them in the two halves of a head.
    pairs_rows: bool = False
    # The file holds 1 + w for the weight w of each norm, except the gated norm after a delta rule.
    shifts_norms: bool = False
    # Transformers alternates the rows of each expert's gate and up matrices, and holds the matrices transposed.
    interleaves_experts: bool = False
    # The delta rule's heads of values take the heads of keys in turn. In Transformers, neighbours share one.
    tiles_heads: bool = False
    layer_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from Llama's

    def key_of(self, name: str) -> str:
        """The key in the model's `state_dict` for a tensor. An unknown name stays as it is."""
        if not (match := _NAME.fullmatch(name)):
            return name
        layer, part, suffix = match.groups()
        if layer is None:
            return f"{_OUTER[part]}.{suffix}" if part in _OUTER else name
        if (part, suffix) == ("attn_sinks", "weight"):
            return f"model.layers.{layer}.self_attn.sinks"
        module = self.layer_names.get(part) or _LAYER.get(part)
        return f"model.layers.{layer}.{module}.{suffix}" if module else name


ARCHITECTURES = {
    "gemma": Architecture("gemma", shifts_norms=True),
    "gemma2": Architecture("gemma2", shifts_norms=True, layer_names=_FOUR_NORMS),
    "gemma3": Architecture("gemma3_text", shifts_norms=True, layer_names=_FOUR_NORMS),
    "gpt-oss": Architecture("gpt_oss", interleaves_experts=True, layer_names=_GPT_OSS),
    "llama": Architecture("llama", pairs_rows=True),
    "mistral3": Architecture("llama", pairs_rows=True),
    "phi3": Architecture("phi3", layer_names={"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3": Architecture("qwen3"),
    "qwen35": Architecture("qwen3_5_text", shifts_norms=True, tiles_heads=True, layer_names=_HYBRID),
    "qwen35moe": Architecture("qwen3_5_moe_text", shifts_norms=True, tiles_heads=True, layer_names=_HYBRID),
    "qwen3moe": Architecture("qwen3_moe"),
    "qwen3next": Architecture("qwen3_5_moe_text", shifts_norms=True, layer_names=_HYBRID),
}


def architecture_of(metadata: Metadata) -> Architecture:
    if (kind := metadata.get(Keys.General.TYPE, str, "model")) != "model":
        raise VkcoreError(f"{metadata.name} holds no language model: its type is {kind!r:.40}. Give the model's file.")
    name = metadata.get(Keys.General.ARCHITECTURE, str)
    if name not in ARCHITECTURES:
        raise VkcoreError(
            f"{metadata.name} has the unsupported architecture {name!r:.40}. GGUF files of {', '.join(ARCHITECTURES)} "
            "are supported. Give one of those, or the model's checkpoint for Transformers."
        )
    return ARCHITECTURES[name]
