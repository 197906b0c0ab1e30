"""Finds out, before a model is compiled, whether decoding over a fixed KV cache gives what Transformers gives.

Models can depend on the cache's length, or on the length of the whole sequence, in ways that no trace reveals. So the
step module runs eagerly on a small twin of the model, in several chunks up to the end of the context, and its logits
are compared with those of one plain call.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from unittest.mock import patch

import torch

from vk_llm.batch_guard import batch_logits
from vk_llm.errors import ContextTooLong, cause_of
from vk_llm.inputs import step_inputs
from vk_llm.sampling import GREEDY
from vk_llm.stand_ins import exportable
from vk_llm.step import CONVENTIONS, Convention, Probe, Step
from vk_llm.twin import SPECIAL_TOKENS, VOCABULARY, Span, spans, twins
from vkcore import VkcoreError

_TOLERANCE = 5e-4  # as a share of the largest logit
# Rounding can tip a choice between two experts. A real fault shows with every prompt, so a mismatch is tried again.
_PROMPTS = 3
_PADDING = 3
_RING_CHUNK = 2  # so short that a ring wraps within a twin's context
_ROUNDING = 1e-6
_HALVINGS = 4
_LEFTOVER = 5  # stands for the state of an earlier sequence, which a chunk at position 0 must ignore
_DIFFERS = "its logits differ from those of Transformers when the text is fed in pieces"


@dataclass(frozen=True)
class Verdict:
    """`convention` gives the right logits for every context from `low` to `high`."""

    convention: Convention
    low: int
    high: int


def verdicts(
    model: Any, context: int, longest: int | None = None, must_check: bool = False, first: tuple[Convention, ...] = ()
) -> Iterator[Verdict]:
    """The conventions that are right at `context`, fastest first. Raises a VkcoreError if there is none.

    With `longest`, the other contexts up to that are examined too. Each convention then comes twice: first with as
    many of them as it is right for, and then with `context` alone.

    A model that has no twin gets a warning, or is refused if `must_check` is set. The conventions in `first` are
    tried ahead of the usual ones.
    """
    name = type(model).__name__
    trial = _trial_for(model, max(context, longest or 0))
    if trial is None and must_check:
        raise VkcoreError(
            f"{name} is not supported: no small copy of it could be built from its config, and a model with "
            "convolution or recurrent state must be checked on one. Choose another model."
        )
    if trial is None:
        warnings.warn(
            f"No small copy of {name} could be built from its config, so its decoding was not checked. "
            "Compare some logits with those of Transformers.",
            stacklevel=2,
        )
        yield Verdict(Convention(), context, context)
        return
    place = next(index for index, span in enumerate(trial.spans) if span.low <= context <= span.high)
    own, below, above = trial.spans[place], trial.spans[:place][::-1], trial.spans[place + 1 :]
    if not trial.has_a_convention(own):
        problem = trial.problem(own, Convention())
        if limit := next((span.high for span in below if trial.has_a_convention(span)), 0):
            raise ContextTooLong(
                f"{name} cannot have a context of {context} tokens: beyond {limit}, {problem}. "
                f"Give a context of at most {limit}.",
                limit,
            )
        raise VkcoreError(f"{name} is not supported at any context: {problem}. Choose another model.")
    for convention in first + CONVENTIONS:
        if trial.problem(own, convention):
            continue
        if longest is not None:
            low, high = trial.last_right(own, below, convention).low, trial.last_right(own, above, convention).high
            if low < high:
                yield Verdict(convention, low, high)
        yield Verdict(convention, context, context)


def _trial_for(model: Any, longest: int) -> _Trial | None:
    """A trial on the smallest twin that runs."""
    for twin in twins(model):
        try:
            return _Trial(twin, spans(model, longest))
        except Exception:  # shrinking broke this twin, in whatever way its code fails
            continue
    return None


class _Trial:
    def __init__(self, twin: Any, spans: list[Span]) -> None:
        self.twin, self.spans, self.probe = twin, spans, Probe.of(twin)
        self._references: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        self._problems: dict[tuple[Span, Convention], str] = {}
        for _ in range(_HALVINGS):
            if not self._amplifies_rounding():
                break
            self._references.clear()
            for weight in twin.parameters():
                weight.data *= 0.5

    def has_a_convention(self, span: Span) -> bool:
        return not all(self.problem(span, convention) for convention in CONVENTIONS)

    def last_right(self, start: Span, further: list[Span], convention: Convention) -> Span:
        """The last span that is reached from `start` without meeting one for which the convention is wrong."""
        return [start, *takewhile(lambda span: not self.problem(span, convention), further)][-1]

    def problem(self, span: Span, convention: Convention) -> str:
        """Why the convention is wrong for these contexts, or an empty string if it is right."""
        if (span, convention) not in self._problems:
            try:
                agrees = self._batch_agrees if convention.pages else self._agrees
                is_right = any(agrees(span, convention, seed) for seed in range(_PROMPTS))
                problem = "" if is_right else _DIFFERS
            except Exception as error:
                problem = f"its code fails on a KV cache of fixed length ({cause_of(error)})"
            self._problems[span, convention] = problem
        return self._problems[span, convention]

    @torch.no_grad()
    def _amplifies_rounding(self) -> bool:
        """A deep twin with random weights can be so sensitive that two right ways to compute it disagree."""
        ids, expected = self._reference(self.spans[0], 0)
        with self.twin.get_input_embeddings().register_forward_hook(lambda _, __, x: x + _ROUNDING * x.roll(1, -1)):
            nudged = self.twin(input_ids=ids, use_cache=False).logits[0]
        return bool((nudged - expected).abs().max() > _TOLERANCE / 2 * expected.abs().max())

    @torch.no_grad()
    def _agrees(self, span: Span, convention: Convention, seed: int) -> bool:
        ids, expected = self._reference(span, seed)
        step = Step(self.twin, self.probe, span.twin_context, convention, _RING_CHUNK)
        for state in step.states.buffers():
            state.fill_(_LEFTOVER)
        count = ids.shape[1]
        ends: tuple[int, ...] = (5, 6, count - 3, count - 2, count)
        if convention.rings:
            ends = (*range(1, count, _RING_CHUNK), count)
        if convention.one_token:
            ends = tuple(range(1, count + 1))
        with exportable(self.twin), _as_if_exporting():
            for start, end in zip((0, *ends), ends, strict=False):
                rows = end - start + _PADDING * (end - start > 1) if convention.pads else None
                text_length = count if convention.takes_length else None
                step(*map(torch.tensor, step_inputs(ids[:, start:end].numpy(), start, GREEDY, rows, text_length)))
                if not (step.logits - expected[end - 1]).abs().max() <= _TOLERANCE * expected.abs().max():
                    return False
        return True

    @torch.no_grad()
    def _batch_agrees(self, span: Span, convention: Convention, seed: int) -> bool:
        texts, expected = zip(*(self._reference(span, seed + _PROMPTS * text) for text in range(2)), strict=True)
        with exportable(self.twin), _as_if_exporting():
            found = batch_logits(self.twin, self.probe, convention, [ids[0].tolist() for ids in texts])
            return all(
                (logits - expected[text][position]).abs().max() <= _TOLERANCE * expected[text].abs().max()
                for text, position, logits in found
            )

    @torch.no_grad()
    def _reference(self, span: Span, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A prompt that fills the context, and its logits. It is shorter if the model has too few positions."""
        key = span.twin_context, seed
        if key not in self._references:
            generator = torch.Generator().manual_seed(seed)
            vocabulary = min(VOCABULARY, self.probe.vocabulary)
            ids = torch.randint(min(SPECIAL_TOKENS, vocabulary - 1), vocabulary, (1, key[0]), generator=generator)
            try:
                self._references[key] = ids, self.twin(input_ids=ids, use_cache=False).logits[0]
            except Exception:
                if span == self.spans[0]:
                    raise
                self._references[key] = self._reference(self.spans[self.spans.index(span) - 1], seed)
            if not self._references[key][1].isfinite().all():
                raise ValueError("the twin's logits are not finite")
            self.twin(input_ids=ids[:, :1], use_cache=False)  # undoes whatever a long call changed in the model
        return self._references[key]


@contextmanager
def _as_if_exporting() -> Iterator[None]:
    """Transformers takes shortcuts in eager mode, such as leaving out a mask, that the compiled program will not."""
    with patch.multiple(torch.compiler, is_exporting=lambda: True, is_compiling=lambda: True):
        yield
