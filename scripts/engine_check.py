"""Runs texts side by side through vk-llm's engine, and compares each token's logprobs with eager PyTorch's."""

from typing import Any

import tokenizers
import torch
from vk_llm import LLM
from vk_llm.engine.loading import load_engine
from vk_llm.requests import Output, Request
from vk_llm.text import Codec

import vkcore

_REPLY = 3  # tokens


@torch.no_grad()
def largest_error(program: vkcore.Program, model: Any, context: int, vocabulary: int) -> float:
    """As a share of the largest logit.

    Three prompts run together: a short one, one of half the context, and one that shares that and nearly fills it.
    Then the longest is asked again with another ending, so that what the engine has kept is used.
    """
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{token}": token for token in range(vocabulary)}))
    long = torch.randint(3, vocabulary, (context - _REPLY,)).tolist()
    engine = load_engine(program, program.metadata, context, parallel=3)
    errors = []
    with LLM._around(engine, Codec(words.to_str(), None, {}, [])) as llm:
        for prompts in ([long[-5:], long[: context // 2 + 3], long], [[*long[:-2], 3]]):
            replies: list[list[Output]] = [[] for _ in prompts]
            for prompt, reply in zip(prompts[:-1], replies, strict=False):
                llm.submit(Request(prompt, _REPLY, logprobs=20), reply.append)
            replies[-1] += llm.stream(Request(prompts[-1], _REPLY, logprobs=20))  # This one ends last.
            for prompt, reply in zip(prompts, replies, strict=True):
                if reply[-1].error:
                    raise RuntimeError(reply[-1].error)
                assert len(reply) == _REPLY
                errors += [_error(model, prompt, reply[: count + 1]) for count in range(_REPLY)]
    return float(torch.tensor(errors).max())


def _error(model: Any, prompt: list[int], reply: list[Output]) -> float:
    ids = [*prompt, *(output.token for output in reply[:-1])]
    logits = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]
    assert reply[-1].logprobs
    tokens, found = zip(*reply[-1].logprobs.top, strict=True)
    expected = logits.log_softmax(0)
    # The second comparison shows that no likelier token is missing.
    wanted = torch.stack([expected[list(tokens)], expected.topk(len(tokens)).values])
    return float((torch.tensor(found) - wanted).abs().max() / logits.abs().max())
