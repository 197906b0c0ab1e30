import pytest
import torch
import transformers
from vk_llm.states import READS_STATE

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 258}
SIZES |= {"pad_token_id": 0, "bos_token_id": 256, "eos_token_id": 257}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], **ATTENTION}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 24, "linear_value_head_dim": 8}
MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 12, "mamba_n_groups": 2, "mamba_chunk_size": 8}
GROUPS = {"n_groups": 2, "chunk_size": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 2}
FAMILIES = {
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": HYBRID | DELTA,
    "mamba": {"intermediate_size": 128},
    "falcon_h1": ATTENTION | MAMBA2 | {"mamba_d_ssm": 128, "time_step_limit": (0.3, 0.9)},
    "qwen3_next": HYBRID | DELTA | EXPERTS | {"shared_expert_intermediate_size": 32},
    "olmo_hybrid": HYBRID | DELTA,
    "kimi_linear": HYBRID | LATENT | {"linear_num_heads": 2, "linear_head_dim": 16, "mlp_layer_types": ["dense"] * 2},
    "falcon_mamba": {"intermediate_size": 128},
    "jamba": ATTENTION | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "mamba2": GROUPS | {"num_heads": 8, "head_dim": 16, "state_size": 16},
    "bamba": ATTENTION | MAMBA2 | {"attn_layer_indices": [1]},
    "granitemoehybrid": HYBRID | MAMBA2 | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "nemotron_h": ATTENTION
    | GROUPS
    | {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "mamba_num_heads": 8, "mamba_head_dim": 16},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "num_attention_heads": 2, "chunk_size": 8},
}


@pytest.fixture(scope="session")
def shrunk():
    """Makes a small model of a family, whose state fades slowly enough to matter."""
    if not READS_STATE:
        pytest.skip("this Transformers is too old for models with state")

    @torch.no_grad()
    def make(kind):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.normal_(-2, 0.5)
            elif weight.ndim > 1 or name.endswith("bias"):
                weight.normal_(std=weight.shape[-1] ** -0.5)
        return model

    return make
