"""What one user gets from vk-llm's engine, beside `Decoder` on the same GGUF file, and what a step of a batch costs.

    python benchmarks/engine.py [SHAPE ...]

The engine is loaded as a server loads it, for 32 sequences. Python's share is the processor time that the engine's
thread spends outside its waits for the device. Every batch's logprobs are checked against `Decoder`'s logits, which
llm.py checks against PyTorch.
"""

import argparse
import queue
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from decoder_shapes import SHAPES
from llm import TOLERANCE, WARM_SECONDS
from llm_programs import CONTEXT, Variant, prepare
from vk_llm import LLM
from vk_llm.decoder import Decoder
from vk_llm.requests import Output, Request
from vk_llm.sampling import Sampling

import vkcore
from vkcore.runtime.vulkan.commands import Fence

PARALLEL, NEW, PROMPT, RUNS = 32, 128, 512, 5


def median_seconds(run: Callable[[], object]) -> float:
    warm = time.perf_counter() + WARM_SECONDS
    while time.perf_counter() < warm:
        run()
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_together(llm: LLM, requests: list[Request]) -> list[list[Output]]:
    replies: list[list[Output]] = [[] for _ in requests]
    ended: queue.SimpleQueue[bool] = queue.SimpleQueue()
    for request, reply in zip(requests, replies, strict=True):
        llm.submit(request, lambda output, reply=reply: (reply.append(output), output.finish and ended.put(True)))
    for _ in requests:
        ended.get()
    return replies


def logprob_error(llm: LLM, decoder: Decoder, prompts: list[list[int]]) -> float:
    """The largest difference at the end of a batch's replies, over the largest logit."""
    replies, errors = run_together(llm, [Request(ids, 48, ignore_eos=True, logprobs=20) for ids in prompts]), []
    for ids, reply in zip(prompts, replies, strict=True):
        list(decoder.generate([*ids, *(output.token for output in reply[:-1])], 1))
        logits = decoder.logits().astype(np.float64)
        tokens, found = zip(*reply[-1].logprobs.top, strict=True)
        errors.append(np.abs(logits[list(tokens)] - np.logaddexp.reduce(logits) - found).max() / np.abs(logits).max())
    return float(np.max(errors))


def step_costs(llm: LLM, requests: Callable[[], list[Request]]) -> tuple[float, float]:
    """The milliseconds of a step, and those that the engine's thread works for."""
    wait, marks = Fence.wait, []

    def timed_wait(fence: Any) -> None:
        marks.append(time.thread_time())
        wait(fence)
        marks.append(time.thread_time())

    run_together(llm, requests())
    steps, start = llm.stats().steps, time.perf_counter()
    with patch.object(Fence, "wait", timed_wait):
        run_together(llm, requests())
    seconds, steps = time.perf_counter() - start, llm.stats().steps - steps
    return 1000 * seconds / steps, 1000 * float(np.diff(marks)[1::2].sum()) / steps


def measure(shape: str, folder: Path) -> float:
    variant, rng = Variant(shape, "Q4_0"), np.random.default_rng(0)

    def prompt(length: int) -> list[int]:
        return rng.integers(SHAPES[shape].vocab, size=length).tolist()

    with (
        LLM(variant.gguf(folder), parallel=PARALLEL) as llm,
        vkcore.load(variant.program(folder), sizes={"context": CONTEXT}) as model,
    ):
        decoder = Decoder(model, context=CONTEXT, prepare=False)
        for label, length, new in (("decode", 1, NEW), ("prefill", PROMPT, 1), ("both", PROMPT, NEW)):
            runs = (
                lambda: list(llm.stream(Request(prompt(length), new, ignore_eos=True))),  # noqa: B023
                lambda: list(decoder.generate(prompt(length), new)),  # noqa: B023
            )
            ours, before = 1000 * np.min([list(map(median_seconds, runs)) for _ in range(2)], 0)
            print(f"{shape} {label}: engine {ours:.2f} ms, Decoder {before:.2f} ms, relative speed {before / ours:.3f}")
        for size in (1, 8, PARALLEL):
            request = Request([], 4 * NEW, Sampling(0.8), ignore_eos=True)
            step, python = step_costs(llm, lambda: [replace(request, prompt=prompt(1)) for _ in range(size)])  # noqa: B023
            print(f"{shape} {size} sequences: {step:.2f} ms a step, of which Python works for {python:.2f}")
        error = logprob_error(llm, decoder, [prompt(int(length)) for length in rng.integers(1, 700, PARALLEL)])
    print(f"{shape} logprob error: {error:.1e}", flush=True)
    return error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=["llama-3.2-1b", "llama-3.1-8b"], metavar="SHAPE")
    parser.add_argument("--keep", type=Path, help="use the files and programs in this folder, and leave them there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        prepare([Variant(shape, "Q4_0") for shape in options.shapes], folder)
        errors = [measure(shape, folder) for shape in options.shapes]
    if not all(error < TOLERANCE for error in errors):
        raise SystemExit("The logprobs of a batch are wrong.")


if __name__ == "__main__":
    main()
