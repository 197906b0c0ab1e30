"""Compiles a stock Transformers encoder-decoder model, with its caches and sampling, into one program."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

import vkcore
from vk_llm.abilities import CONTEXT_SIZE, Abilities
from vk_llm.engine.layout import Layout
from vk_llm.errors import failing_as
from vk_llm.export import EXAMPLE_LENGTH, one_at_a_time
from vk_llm.seq2seq import layout
from vk_llm.seq2seq.rules import Rules, describe
from vk_llm.seq2seq.step import Seq2SeqStep, TextStep
from vk_llm.stand_ins import exportable
from vk_llm.tracing import refusal
from vkcore import VkcoreError

SHORTEST_CONTEXT = 8  # the check needs this much room
_CHECKED_SOURCE, _CHECKED_REPLY = 5, 4  # tokens
_TOLERANCE = 1e-3  # of the largest logit


def compile_seq2seq(model: Any, *, context: int, max_context: int | None = None, **options: Any) -> vkcore.Program:
    """A program for a float32 model from text to text. A prompt may have `context` tokens, and so may its reply.

    With `max_context` it can be loaded with any context up to that, if the model allows. `options` go to
    `vkcore.compile`.
    """
    if context < SHORTEST_CONTEXT:
        raise VkcoreError(
            f"An encoder-decoder model needs a context of at least {SHORTEST_CONTEXT}. Give a larger one."
        )
    description = describe(model.generation_config, getattr(model.config, "pad_token_id", None))
    options = options | {"metadata": {**(options.get("metadata") or {}), **description.as_metadata()}}
    with _must_run(model):
        step = TextStep(model, context, Rules(model.generation_config))
    source = _some_tokens(step, _CHECKED_SOURCE)
    padded = torch.nn.functional.pad(source, (0, SHORTEST_CONTEXT - _CHECKED_SOURCE), value=description.padding)
    check(step, source, (padded, torch.tensor(_CHECKED_SOURCE)))
    example = (source[:, :EXAMPLE_LENGTH].clone(), torch.tensor(EXAMPLE_LENGTH))
    ranges = [(SHORTEST_CONTEXT, max_context)] if max_context else []
    return compile_step(step, example, [*ranges, (context, context)], options)


def check(step: Seq2SeqStep, source: Tensor, arguments: tuple[Tensor, ...]) -> None:
    """Refuses a model whose logits, token by token after `step.encode(*arguments)`, are not those of one plain call."""
    model, reply = step.model, _some_tokens(step, _CHECKED_REPLY)
    if any(module.training for module in model.modules()):
        raise VkcoreError("The model is in training mode. Call its eval() first.")
    with one_at_a_time, torch.no_grad(), _must_run(model):
        expected = model(source, decoder_input_ids=reply, use_cache=False).logits[0]
        with exportable(model):
            step.encode(*arguments)
            logits = torch.stack([step.logits(token[None], torch.tensor(at)) for at, token in enumerate(reply[0])])
    for name, buffer in step.named_buffers():
        if not name.startswith(("model.", "rules.")):
            buffer.zero_()
    if not (logits - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise VkcoreError(
            f"{type(model).__name__} is not supported: its logits change with a padded prompt or a cache of fixed "
            "length. Choose another model."
        )


def compile_step(
    step: Seq2SeqStep, example: tuple[Tensor, ...], ranges: list[tuple[int, int]], options: dict[str, Any]
) -> vkcore.Program:
    """Compiles for the first of these ranges of contexts that can be traced. `example` holds what `encode` takes."""
    failure = None
    with one_at_a_time, exportable(step.model):
        for low, high in ranges:
            for step.counts_in_python in (False, True):
                try:
                    return _compile(step, example, low, high, options)
                except VkcoreError as error:
                    if error.__cause__ is None:
                        raise  # PyTorch could trace the model, so another way would not help
                    failure = error
    raise refusal(type(step.model).__name__, failure) from failure


def _compile(
    step: Seq2SeqStep, example: tuple[Tensor, ...], low: int, high: int, options: dict[str, Any]
) -> vkcore.Program:
    encode: dict[str, Any] = {"args": example}
    if isinstance(step, TextStep):
        encode["dynamic_shapes"] = ({1: Dim("length", min=2, max=high)}, None)
    if low < high:
        context = Dim(CONTEXT_SIZE, min=low, max=high)
        caches = (*step.layers.named_buffers("layers"), *step.cross.named_buffers("cross"))
        options = options | {"dynamic_buffers": {"history": {0: context}} | {name: {2: context} for name, _ in caches}}
    described = Abilities(high, True, low, high).as_metadata() | Layout(step.vocabulary).as_metadata()
    options = options | {"metadata": {**(options.get("metadata") or {}), **described}}
    decode = {"args": (torch.zeros((1, layout.CONTROL_WORDS), dtype=torch.int64),)}
    return vkcore.compile(step, methods={"encode": encode, "decode": decode}, **options)


def _some_tokens(step: Seq2SeqStep, count: int) -> Tensor:
    """They lie in the middle of the vocabulary, away from the special tokens at either end."""
    return (step.vocabulary // 2 + torch.arange(count))[None] % step.vocabulary


def _must_run(model: Any) -> Any:
    return failing_as(f"{type(model).__name__} does not run with a cache of fixed length", "Choose another model.")
