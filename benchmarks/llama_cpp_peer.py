"""Times llama.cpp's Vulkan backend on a GGUF file. Needs `llama-bench`."""

import json
import statistics
import subprocess
from collections.abc import Collection
from pathlib import Path

Work = tuple[int, int, int]


def tokens_per_second(path: Path, works: Collection[Work], rounds: int, runs: int) -> dict[Work, float]:
    """The best round's median of each (prompt, new, depth), with flash attention on.

    Works of one depth alternate in one process, since its first round can be three times slower than the later ones.
    """
    rates: dict[Work, float] = {}
    for depth in {work[2] for work in works}:
        prompt, new = (max(work[part] for work in works if work[2] == depth) for part in (0, 1))
        rates |= _best_rates(path, ["-p", str(prompt), "-n", str(new), "-d", str(depth)], rounds, runs)
    return rates


def prompt_milliseconds(path: Path, lengths: list[int], runs: int) -> list[float]:
    """The time that a prompt of each length takes once llama.cpp is warm.

    llama-bench runs each length once before it times it. The whole list runs twice, and the better median counts.
    """
    rates = _best_rates(path, ["-p", ",".join(map(str, lengths)), "-n", "0"], 2, runs)
    return [1000 * length / rates[length, 0, 0] for length in lengths]


def _best_rates(path: Path, sizes: list[str], rounds: int, runs: int) -> dict[Work, float]:
    repeats = ["-r", str(runs), "-fa", ",".join("1" * rounds)]
    command = ["llama-bench", "-m", str(path), "-ngl", "99", "-o", "json", *sizes, *repeats]
    rates: dict[Work, float] = {}
    for row in json.loads(subprocess.run(command, check=True, capture_output=True).stdout):
        work = row["n_prompt"], row["n_gen"], row["n_depth"]
        rates[work] = max(rates.get(work, 0), statistics.median(row["samples_ts"]))
    return rates
