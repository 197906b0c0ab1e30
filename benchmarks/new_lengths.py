"""The part of llm.py that times the first token of prompts whose lengths a loaded model has never seen."""

import gc
import statistics
import time
from typing import Any

import numpy as np
from vk_llm.decoder import Decoder

LABEL = "new lengths"
COUNT, SHORTEST, LONGEST = 50, 5, 2000
CHECKED = 6  # the logits of this many prompts are checked, from the shortest to the longest


def lengths() -> list[int]:
    """Distinct and log-uniform, so that short prompts count as much as long ones."""
    rng = np.random.default_rng(0)
    found: dict[int, None] = {}
    while len(found) < COUNT:
        found[round(SHORTEST * (LONGEST / SHORTEST) ** rng.random())] = None
    return list(found)


def time_lengths(decoder: Decoder, vocab: int, repeats: int, warm_seconds: float) -> dict[str, Any]:
    """The decoder must not have run yet. Only single steps run before the prompts, to raise the card's clocks."""
    rng = np.random.default_rng(1)
    prompts = [rng.integers(vocab, size=length).tolist() for length in lengths()]
    checked = {sorted(lengths())[round(place)] for place in np.linspace(0, COUNT - 1, CHECKED)}

    def milliseconds(prompt: list[int]) -> float:
        start = time.perf_counter()
        list(decoder.generate(prompt, 1))
        return 1000 * (time.perf_counter() - start)

    gc.collect()  # this process has imported torch, so a full collection inside a timed prompt would be long
    recordings, unseen, checks = decoder.model.stats["recordings"], [], []
    warm = time.perf_counter() + warm_seconds
    while time.perf_counter() < warm:
        list(decoder.generate([1], 8))
    for prompt in prompts:
        unseen.append(milliseconds(prompt))
        if len(prompt) in checked:
            checks.append((prompt, decoder.logits()))
    rounds = [list(map(milliseconds, prompts)) for _ in range(repeats)]
    return {
        "lengths": lengths(),
        "unseen ms": unseen,
        "seen ms": list(map(statistics.median, zip(*rounds, strict=True))),
        "re-recorded": decoder.model.stats["recordings"] - recordings,
        "checks": checks,
    }


def print_table(rows: list[dict[str, Any]]) -> None:
    print(f"\nFirst token of {COUNT} prompts of {SHORTEST} to {LONGEST:,} tokens: median / worst (at which length).\n")
    columns = ["shape", "unseen ms", "seen ms", "llama.cpp ms", "unseen over seen", "unseen over llama.cpp"]
    columns += ["logit error", "re-recorded", "load s", "prepare s"]
    print(f"| {' | '.join(columns)} |\n" + "|---" * len(columns) + "|")
    for row in rows:
        unseen, seen, peer = (np.array(row.get(name, [])) for name in columns[1:4])
        figures = [unseen, seen, peer, unseen / seen, unseen / peer if peer.size else peer]
        cells = [
            f"{np.median(x):.2f} / {x.max():.2f} ({row['lengths'][x.argmax()]})" if x.size else "" for x in figures
        ]
        cells += [
            f"{row['logit error']:.1e}",
            str(row["re-recorded"]),
            f"{row['load s']:.1f}",
            f"{row['prepare s']:.1f}",
        ]
        print(f"| {row['shape']} | {' | '.join(cells)} |")
