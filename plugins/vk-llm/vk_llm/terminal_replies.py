"""Prints replies as they come, for the commands."""

import time
from contextlib import closing
from typing import Any

from vk_llm import console
from vk_llm.llm import LLM, raise_if_cut_short
from vk_llm.requests import Request
from vk_llm.sampling import Sampling


class Replies:
    def __init__(
        self, llm: LLM, max_tokens: int, sampling: Sampling, stop: list[str], schema: dict[str, Any] | None
    ) -> None:
        self._llm, self._settings = llm, (max_tokens, sampling, stop)
        self._grammar = None if schema is None else llm.grammars.json(schema)
        self.text = ""  # as much of the latest reply as was printed
        self.summary = ""  # its counts and speeds

    def show(self, prompt: list[int], *, continues: bool = False) -> None:
        """If the reply `continues` the prompt's text, a space between the two is kept."""
        request = Request(prompt, *self._settings, grammar=self._grammar and self._grammar.copy(), continues=continues)
        self.text, self.summary, times = "", "", [time.perf_counter()]
        with closing(self._llm.stream(request)) as outputs:
            for output in console.with_wait_shown(outputs):
                if output.token is not None:
                    times.append(time.perf_counter())
                self.text += output.text
                console.show(output.text)
        raise_if_cut_short(output, self._llm.context)
        if len(times) > 1:
            computed = len(prompt) - output.cached
            rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
            ending = " Stopped at --max-tokens." if output.finish == "length" else ""
            self.summary = (
                f"Prompt: {computed} tokens, {computed / (times[1] - times[0]):.1f} tokens/s. "
                f"Generated: {len(times) - 1} tokens{rate}.{ending}"
            )
