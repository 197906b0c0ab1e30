"""A loaded model that answers prompts. Where it can, it reuses the tokens that a prompt shares with the one before."""

import time
from collections.abc import Generator
from contextlib import closing

from vk_llm.decoder import Decoder
from vk_llm.sampling import Sampling
from vk_llm.text import Codec


class Session:
    def __init__(self, decoder: Decoder, codec: Codec, sampling: Sampling, max_tokens: int) -> None:
        self.decoder, self.codec, self.sampling, self.max_tokens = decoder, codec, sampling, max_tokens
        self.summary = ""  # the counts and speeds of the latest reply
        self._cached: list[int] = []  # the tokens that the KV cache holds

    def reply(self, prompt: list[int], *, continues: bool = False) -> Generator[str, None, None]:
        """Yields the reply in pieces. If it `continues` the prompt's text, a space between the two is kept."""
        with closing(self._tokens(prompt)) as tokens:
            yield from self.codec.stream(tokens, prompt if continues else ())

    def forget(self) -> None:
        """Empties the KV cache. Call this after Ctrl-C, which may have interrupted a write to it."""
        self._cached = []
        self.decoder.model.reset()

    def _tokens(self, prompt: list[int]) -> Generator[int, None, None]:
        kept = 0
        while kept < min(len(self._cached), len(prompt) - 1) and self._cached[kept] == prompt[kept]:
            kept += 1
        self._cached, self.summary = prompt[:kept], ""
        times, unwritten = [time.perf_counter()], prompt[kept:]
        computed = len(prompt) - self.decoder.resume_at(prompt[kept:], kept)
        ending = " Stopped at --max-tokens."
        with closing(self.decoder.generate(prompt[kept:], self.max_tokens, self.sampling, kept)) as tokens:
            for token in tokens:
                times.append(time.perf_counter())
                self._cached += unwritten
                unwritten = [token]
                if token in self.codec.stop_ids:
                    ending = ""
                    break
                yield token
        if len(times) > 1:
            rate = f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
            self.summary = (
                f"Prompt: {computed} tokens, {computed / (times[1] - times[0]):.1f} tokens/s. "
                f"Generated: {len(times) - 1} tokens{rate}.{ending}"
            )
