import pytest
import torch
import transformers
from vk_llm import stacks


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_stacks_beyond_the_limit_lie_in_files_and_keep_their_values(dtype, tmp_path, monkeypatch):
    config = transformers.MixtralConfig(hidden_size=64, intermediate_size=16, num_hidden_layers=2, vocab_size=32)
    saved = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    saved.save_pretrained(tmp_path)
    monkeypatch.setattr(stacks, "IN_MEMORY_BYTES", saved.model.layers[0].mlp.experts.gate_up_proj.nbytes)
    with stacks.stacks_in_files():
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto")
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    owns_memory = [weight.untyped_storage().resizable() for weight in loaded.parameters() if weight.ndim == 3]
    assert sorted(owns_memory) == [False, False, False, True]
