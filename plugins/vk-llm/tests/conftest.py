import pytest
import tokenizers
import torch
import transformers

TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.role not in ('system', 'user', 'assistant') %}{{ raise_exception('unknown role') }}{% endif %}
{{ message.role[0] | tojson }}{% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}{% endfor %}
{% if add_generation_prompt %}"a"{% endif %}"""


@pytest.fixture(scope="session")
def tokenizer():
    """One token a byte, so that any character outside ASCII takes several."""
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="session")
def llama():
    """In bfloat16 with tied weights, as real checkpoints are. It writes only printable ASCII."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=258,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=96,
        tie_word_embeddings=True,
        initializer_range=0.3,
        bos_token_id=256,
        eos_token_id=257,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.lm_head.weight.data[94:] *= 0.05
    return model


@pytest.fixture(scope="session")
def eager_greedy(llama):
    """The tokens that Transformers generates in float32, and the logits of the last."""
    reference = transformers.AutoModelForCausalLM.from_config(llama.config, dtype=torch.float32).eval()
    reference.load_state_dict(llama.state_dict())

    @torch.no_grad()
    def run(prompt, count):
        ids = list(prompt)
        for _ in range(count):
            logits = reference(torch.tensor([ids])).logits[0, -1]
            ids.append(int(logits.argmax()))
        return ids[len(prompt) :], logits

    return run
