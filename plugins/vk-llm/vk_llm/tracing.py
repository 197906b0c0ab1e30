"""Gets a step traced for chunks of any length, or says in plain words why the model's code does not allow that."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack

import torch.fx.experimental._config as shape_config

from vk_llm.step import Step
from vkcore import Program, VkcoreError

_NARROWS_SIZES = "Constraints violated"
# Each row holds a pattern for PyTorch's message, and what the model's code does to cause it.
_CAUSES = (
    (r"data-dependent expression|specialized integer", "it needs a tensor's value, such as the position, in Python"),
    (_NARROWS_SIZES, "it takes another path for some numbers of tokens"),
)


def for_any_length(step: Step, compile_step: Callable[[], Program]) -> Program:
    """PyTorch's ops ask whether a size is 1, even a size such as `length - 1` or a count of groups of tokens.

    That ties a trace to some lengths. If it does, the step is traced again with the ops taking their general path.
    """
    if not step.has_tails():  # Tokens in groups always need the second way.
        try:
            return compile_step()
        except VkcoreError as error:
            if _NARROWS_SIZES not in str(error.__cause__):
                raise
    with ExitStack() as stack:
        # This begins only once the inputs have their sizes. The compiler then still examines a length of 1 itself.
        def take_general_paths(*_: object) -> None:
            stack.enter_context(shape_config.patch(backed_size_oblivious=True))

        stack.enter_context(step.register_forward_pre_hook(take_general_paths))
        return compile_step()


def refusal(name: str, failure: VkcoreError | None) -> VkcoreError:
    """`failure` is the compiler's error. Its advice is for the author of the model, and is of no use to a user."""
    cause = next((words for pattern, words in _CAUSES if failure and re.search(pattern, str(failure.__cause__))), None)
    place = re.search(r"([^/\\ ]+\.py):(\d+)", str(failure))
    if not cause or not place:
        return VkcoreError(f"{name} cannot be compiled with a KV cache. {failure}")
    return VkcoreError(
        f"{name} is not supported: its code cannot be traced with a KV cache of fixed length, since {cause} "
        f"(line {place[2]} of {place[1]}). Choose another model."
    )
