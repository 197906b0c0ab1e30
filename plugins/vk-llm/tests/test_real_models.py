"""Real checkpoints through `vkcore generate`. They take minutes: run with `-m slow`."""

import pytest
import torch
import transformers
from vk_llm import LLM, store
from vk_llm.commands import Quantize, generate
from vk_llm.recipe import Recipe
from vk_llm.requests import Request
from vk_llm.source import Source

from vkcore.testing import assert_same

pytestmark = [pytest.mark.hub, pytest.mark.slow]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["What is the capital of France?", "Write a short story about a robot.", "Explain why the sky is blue."]


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.setenv("VKCORE_CHECK", "0")


def test_int4_answers_sensibly_on_the_gpu_alone(capsys):
    generate(SMALL, PROMPTS[0], quantize=Quantize.int4, max_tokens=16)
    assert "Paris" in capsys.readouterr().out
    assert store.find_or_build(Recipe(Source.of(SMALL), "int4", None, False)).cpu_ops == []


@pytest.mark.parametrize(
    "name, prompts, count",
    [
        (SMALL, PROMPTS, 32),
        ("distilbert/distilgpt2", ["My favourite city is"], 16),
        ("HuggingFaceTB/SmolLM2-360M-Instruct", PROMPTS[:1], 16),
    ],
    ids=["135M", "distilgpt2", "360M"],
)
def test_greedy_text_and_logits_equal_those_of_transformers(capsys, name, prompts, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        if tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = reference.generate(**inputs, max_new_tokens=count, do_sample=False)[0]
        generate(name, prompt, max_tokens=count)
        assert capsys.readouterr().out == tokenizer.decode(ids[inputs.input_ids.shape[1] :], skip_special_tokens=True)

    with LLM(name, parallel=1) as llm, torch.no_grad():
        first, second = llm.stream(Request(ids.tolist(), 2, ignore_eos=True, logprobs=20))
        expected = reference(torch.tensor([[*ids.tolist(), first.token]])).logits[0, -1].log_softmax(0)
    tokens, logprobs = zip(*second.logprobs.top, strict=True)
    assert_same(torch.tensor(logprobs), expected[list(tokens)], 1e-3)
    assert second.token == expected.argmax()
    assert store.find_or_build(Recipe(Source.of(name), "none", None, False)).cpu_ops == []
