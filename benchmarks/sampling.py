"""Microseconds of vk-llm's samplers for one step, by the request's settings and the number of rows.

    python benchmarks/sampling.py [--vocabulary N] [--rows N ...] [--steps N]

Each cell is the mean over steps and then the slowest step, since a filter's cost depends on the draw. The first column
is the op that `Decoder` uses. The first step of each batch is checked against the op in PyTorch.
"""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from vk_llm.batch_sampler import BatchSampler
from vk_llm.sampling import GREEDY, Sampling
from vk_llm.slot_sampling import MASKS, SETTINGS_WORDS, mask_words, settings_row, slot_contents
from vk_llm.torch_op import sample

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.testing import module_of

CHECKED_ROWS = 4


class Case(NamedTuple):
    sampling: Sampling
    logprobs: int | None = None
    is_masked: bool = False
    is_flat: bool = False  # as the logits of a model with random weights are

    @property
    def suits_decoder(self) -> bool:
        return not (self.sampling.min_p or self.sampling.has_penalty or self.logprobs is not None or self.is_masked)


CASES = {
    "greedy": Case(GREEDY),
    "temperature": Case(Sampling(0.8)),
    "top-p 0.9": Case(Sampling(0.8, top_p=0.9)),
    "top-p 0.95, temperature 1": Case(Sampling(1.0, top_p=0.95)),
    "top-k 40": Case(Sampling(0.8, 40)),
    "top-k 20, top-p 0.95": Case(Sampling(0.8, 20, 0.95)),
    "min-p 0.05": Case(Sampling(0.8, min_p=0.05)),
    "top-p 0.9, penalty and bias": Case(Sampling(0.8, top_p=0.9, repetition_penalty=1.1, logit_bias={1: -5})),
    "greedy, mask": Case(GREEDY, is_masked=True),
    "greedy, 5 logprobs": Case(GREEDY, 5),
    "greedy, 20 logprobs": Case(GREEDY, 20),
    "top-p 0.9, flat logits": Case(Sampling(1.0, top_p=0.9), is_flat=True),
}


def make_logits(rows: int, vocabulary: int, is_flat: bool) -> torch.Tensor:
    """Chances that fall as a power of the rank. At temperature 1, top-p 0.95 keeps from 3 to about 1,600 tokens."""
    if is_flat:
        return torch.randn(rows, vocabulary)
    ranks = torch.stack([torch.randperm(vocabulary) + 1.0 for _ in range(rows)])
    return 22 - torch.linspace(1.35, 3, rows)[:, None] * ranks.log()


def microseconds(model: vkcore.Model, calls: list[tuple[Any, ...]]) -> str:
    def one(args: tuple[Any, ...]) -> float:
        return sum(item.microseconds for item in profile(model, args, {}, 3) if item.op.startswith("vk_llm"))

    times = [one(args) for args in calls]
    return f"{np.mean(times):.1f} / {max(times):.1f}"


def measure_single(model: vkcore.Model, case: Case, logits: torch.Tensor, steps: int) -> str:
    if not case.suits_decoder:
        return ""
    row = model.to_device(logits[0])
    return microseconds(model, [(row, np.frombuffer(case.sampling.encode(at), np.int64)) for at in range(steps)])


def measure_batch(model: vkcore.Model, case: Case, logits: torch.Tensor, steps: int) -> str:
    rows, vocabulary = logits.shape
    contents = slot_contents(case.sampling, vocabulary, range(0, vocabulary, 300), [])
    contents[MASKS] = np.full(mask_words(vocabulary), 0x55555555, np.int32)
    reference = BatchSampler(vocabulary, CHECKED_ROWS)
    for name, row in contents.items():
        getattr(reference, name)[:] = torch.from_numpy(row)
        for slot in range(rows):
            model.write_buffer(name, row, row=slot)
    options: dict[str, Any] = {"logprobs": case.logprobs, "is_masked": case.is_masked}
    settings = np.stack([settings_row(replace(case.sampling, seed=slot), slot, **options) for slot in range(rows)])
    on_device = model.to_device(logits)
    calls = [(on_device, np.column_stack([np.full(rows, at), settings[:, 1:]])) for at in range(steps)]
    expected = reference(logits[:CHECKED_ROWS], torch.from_numpy(calls[0][1][:CHECKED_ROWS]))
    np.testing.assert_array_equal(model(*calls[0])[:CHECKED_ROWS, ::2], expected[:, ::2])
    return microseconds(model, calls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    most, batch = max(args.rows), {0: torch.export.Dim("batch", min=1, max=max(*args.rows, 2))}
    example = torch.zeros(2, args.vocabulary), torch.zeros(2, SETTINGS_WORDS, dtype=torch.int64)
    many = vkcore.compile(BatchSampler(args.vocabulary, most), example, dynamic_shapes=(batch, batch), fallback=False)
    example = torch.zeros(args.vocabulary), torch.zeros(4, dtype=torch.int64)
    one = vkcore.compile(module_of(lambda logits, words: sample(logits, words)), example, fallback=False)

    print("| settings | Decoder's op | " + " | ".join(f"batch {rows}" for rows in args.rows) + " |")
    print("|---" * (len(args.rows) + 2) + "|")
    with vkcore.load(one, check=False) as single, vkcore.load(many, check=False) as batched:
        for name, case in CASES.items():
            logits = make_logits(most, args.vocabulary, case.is_flat)
            cells = [measure_single(single, case, logits, args.steps)]
            cells += [measure_batch(batched, case, logits[:rows], args.steps) for rows in args.rows]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
