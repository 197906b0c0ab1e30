"""Builds a tiny model of any causal type in Transformers, with random weights and every kind of layer that it has."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
import transformers.modeling_utils  # Some of what it imports fails if that first happens under the meta device.

VOCABULARY, WINDOW, POSITIONS = 160, 8, 64
_MOST_WEIGHTS = 20_000_000
_LAYERS = re.compile(r"^(num_hidden_layers|n_layers?|num_layers|decoder_layers|num_decoder_layers|num_blocks)$")
# Configs share no schema, so fields are recognised by their names. The first pattern that matches gives the value.
_SIZES = {
    r"vocab_size": VOCABULARY,
    r"_token_(id|index)$": 1,
    r"^(hidden_size|d_model|n_embd|n_embed|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|lru_width)$": 64,
    r"^(mamba_n_heads|mamba_num_heads|n_mamba_heads)$": 8,
    r"^(mamba_d_ssm|mamba_intermediate_size)$": 128,
    r"^index(er)?_n_heads$": 16,  # With few, many scores are 0, and which of equal scores wins is not defined.
    r"^(index_topk|indexer_budget)$": 2 * WINDOW,
    r"intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|^dff$|d_inner|block_ff_dim": 96,
    r"(key_value_heads|kv_heads|kv_n_heads|num_key_heads|query_groups)$": 2,
    r"(^|_)(attention_heads|n_heads?|num_heads|num_value_heads)$": 4,
    r"rotary_dim": 8,
    r"qk_head_dim": 32,
    r"head_dim$|d_head$|headdim$|kv_channels|_lora_rank$|per_layer_input$|d_state$|state_size$": 16,
    r"per_tok|experts_per|top_k|moe_k$|topk$": 2,
    r"^(n_groups?|mamba_n_groups|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers)$": 1,
    r"_layer_offset$": 1,
    r"^(\w+_layer_period|full_attention_interval|sliding_window_pattern|no_rope_layer_interval)$": 2,
    r"^(num_local_experts|num_experts|n_routed_experts|moe_num_experts|num_routed_experts)$": 4,
    r"window(_size)?$|chunk_size$": WINDOW,
    r"positions$|max_position_embeddings$|max_seq_len$|n_ctx": POSITIONS,
}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 2 * WINDOW, "indexer_compress_ratio": 4}
# What the stock configs of some types leave unset, or set in a way that the patterns do not mend.
_FIELDS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": WINDOW}},
    "dory": {"layer_types": None, "num_hidden_layers": 4, "n_input_layers": 1, "n_output_layers": 1}
    | {"n_recurrent_layers": 2},
    "dots1": _EXPERTS,
    "dots3_note_text": {"head_dim": 32, "per_layer_config": None},
    "falcon_h1": {"mamba_d_head": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_hidden_layers": 2},
    "kolibri1_1": {"layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"]}
    | {"num_hidden_layers": 3, "index_layers": [1], "kv_source_layers": [0, 1, 1], "index_num_heads": 2}
    | {"index_compression": 4, "index_pool_size": 3 * WINDOW, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
}


def shrunken(kind: str) -> Any:
    """A model that runs in eager PyTorch. Raises the last attempt's error if no way of shrinking gives one."""
    errors: list[Exception] = []
    for config in _configs(kind, errors):
        try:
            return _working_model(config)
        except Exception as error:  # the model's own code may raise anything
            errors.append(error)
    raise errors[-1]


def _configs(kind: str, errors: list[Exception]) -> Iterator[Any]:
    """A config works out some fields from others, so it is given either all its fields or only the changed ones."""
    stock = transformers.AutoConfig.for_model(kind)
    for has_fewer_kv_heads in (True, False):
        for is_whole in (True, False):
            fields = _shrink(stock.to_dict(), has_fewer_kv_heads, is_whole) | _FIELDS.get(kind, {})
            if text := fields.get("text_config"):
                text |= _FIELDS.get(text.get("model_type"), {})
            try:
                yield type(stock)(**{name: item for name, item in fields.items() if name != "model_type"})
            except Exception as error:
                errors.append(error)


def _shrink(fields: dict[str, Any], has_fewer_kv_heads: bool, is_whole: bool) -> dict[str, Any]:
    depth = next((item for name, item in fields.items() if _LAYERS.match(str(name)) and type(item) is int), None)
    depth = depth or len(fields.get("layer_types") or fields.get("layers_block_type") or ())
    lists = {name: item for name, item in fields.items() if isinstance(item, list) and len(item) == depth > 1}
    kept = _one_layer_of_each_kind(list(lists.values()), depth)
    small: dict[str, Any] = {}
    for name, item in fields.items():
        size = next((size for pattern, size in _SIZES.items() if re.search(pattern, str(name))), None)
        size = 4 if size == 2 and str(name).endswith("_heads") and not has_fewer_kv_heads else size
        if name in lists:
            small[name] = [min(item[at], size) if size and type(item[at]) is int else item[at] for at in kept]
        elif name == "per_layer_config" and item:
            own = {int(at): changes for at, changes in item.items()}
            small[name] = {new: _shrink(own[at], has_fewer_kv_heads, True) for new, at in enumerate(kept) if at in own}
        elif isinstance(item, dict) and (str(name).endswith("config") or "model_type" in item):
            small[name] = _shrink(item, has_fewer_kv_heads, True)
        elif _LAYERS.match(str(name)) and item:
            small[name] = len(kept)
        elif type(item) is int and size and item > 0:
            small[name] = min(item, size)
        elif name == "is_decoder":
            small[name] = True
        elif name == "num_kv_shared_layers" and item:
            small[name] = len(kept) // 2
        elif name == "expand" and fields.get("num_heads"):  # so that the heads fill the inner width
            small[name] = 1
        elif is_whole:
            small[name] = item
    return small


def _one_layer_of_each_kind(lists: list[list[Any]], depth: int) -> list[int]:
    """Each kind comes twice, so that a later layer can share the cache of an earlier one."""
    firsts: dict[str, int] = {}
    for at in range(depth):
        firsts.setdefault(repr([items[at] for items in lists]), at)
    kinds = list(firsts.values())[:3] or [0]
    return kinds * 2 if len(kinds) < 3 else kinds


@torch.no_grad()
def _working_model(config: Any) -> Any:
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    for weight in model.parameters():  # Fresh weights are so small and even that they would hide faults.
        if weight.ndim > 1:
            weight.normal_(std=0.7 * max(weight.shape[-2:]) ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    ids = torch.randint(3, VOCABULARY, (1, 5 * WINDOW))
    whole, start = (model(input_ids=part, use_cache=False).logits[0] for part in (ids, ids[:, : 3 * WINDOW]))
    if not (whole[: len(start)] - start).abs().max() <= 1e-3 * whole.abs().max():
        raise ValueError("its logits depend on later tokens, or are not finite")
    model(input_ids=ids[:, :3], use_cache=True)
    return model
