"""Tokens/s and time to the first token of quantized language models, beside llama.cpp's Vulkan backend.

    python benchmarks/llm.py [SHAPE[:WEIGHTS[:WORK]] ...]      for example: qwen3-4b llama-3.1-8b:Q4_0,int4:decode

WEIGHTS and WORK are lists with commas. They default to Q4_0, and to decode and prefill. With no argument, all the rows
of docs/performance.md are timed.

Both sides read the same GGUF file. The weights "int4" are vkcore's own, and have no peer. It times vk-llm's `Decoder`
by the wall clock, and then checks that run's logits against PyTorch on the dequantized weights. All
compiling is over before any timing starts.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import batch_steps
import gguf_files
import llama_cpp_peer
import new_lengths
import numpy as np
from decoder_shapes import SHAPES
from llm_programs import CONTEXT, WITHOUT_FEATURES, WITHOUT_PLUGINS, Variant, prepare, progress
from llm_weights import KINDS, OWN, logit_errors
from vk_llm.abilities import CONTEXT_SIZE
from vk_llm.decoder import Decoder
from vk_llm.sampling import GREEDY

import vkcore
from vkcore.runtime.profiling import profile

TOLERANCE = 0.02  # of the largest logit
WARM_SECONDS = 0.6  # A card that has been idle needs some time to raise its clocks.
ALL_ROWS = (
    "smollm2-135m",
    "llama-3.2-1b:Q4_0:decode,prefill,deep,long,lengths",
    "llama-3.2-1b:Q4_K_M,Q8_0,int4",
    "llama-3.1-8b:Q4_0:decode,prefill,lengths,batch",
    "llama-3.1-8b:Q4_K_M,Q8_0,int4",
    "qwen3-0.6b",
    "qwen3-4b",
    "gemma-3-1b",
)


class Work(NamedTuple):
    prompt: int
    new: int
    depth: int = 0


class Repeats(NamedTuple):
    """For both sides, a figure is the best of some rounds, each the median of some runs."""

    rounds: int
    runs: int

    def of(self, work: Work) -> "Repeats":
        return Repeats(1, min(self.runs, 3)) if work.prompt > CONTEXT else self  # A long run varies little.


WORKS = {
    "decode 128": Work(0, 128),
    "prefill 512": Work(512, 0),
    "decode 128 at depth 4096": Work(0, 128, 4096),
    "prefill 32,768": Work(32768, 0),
}
CHOICES = dict(zip(("decode", "prefill", "deep", "long"), WORKS, strict=True))
CHOICES |= {"lengths": new_lengths.LABEL, "batch": batch_steps.LABEL}
Row = dict[str, Any]


def time_work(decoder: Decoder, work: Work, vocab: int, repeats: Repeats) -> Row:
    ids = np.random.default_rng(0).integers(vocab, size=work.depth + (work.prompt or 1)).tolist()
    if work.depth:
        list(decoder.generate(ids[: work.depth], 1))

    def run() -> tuple[float, list[int]]:
        start = time.perf_counter()
        tokens = list(decoder.generate(ids[work.depth :], work.new or 1, position=work.depth))
        return (work.prompt + work.new) / (time.perf_counter() - start), tokens

    run()
    warm = time.perf_counter() + (0 if work.prompt > CONTEXT else WARM_SECONDS)
    while time.perf_counter() < warm:
        run()
    recordings = decoder.model.stats["recordings"]
    results = [[run() for _ in range(repeats.runs)] for _ in range(repeats.rounds)]
    return {
        "ours": max(statistics.median(rate for rate, _ in batch) for batch in results),
        "re-recorded": decoder.model.stats["recordings"] - recordings,
        "checks": [(ids + results[-1][-1][1][:-1], decoder.logits())],
    }


def dispatches_of(decoder: Decoder, work: Work) -> int:
    """In one step: a new token, or a chunk of the prompt. It overwrites the start of the cache."""
    rows = min(work.prompt or 1, decoder.chunk)
    return len(profile(decoder.model, decoder._inputs(np.zeros((1, rows), np.int64), 0, GREEDY, rows, rows), {}, 1))


def time_ours(variant: Variant, folder: Path, labels: list[str], repeats: Repeats) -> list[Row]:
    path, vocab = variant.program(folder), SHAPES[variant.shape].vocab
    names = {"shape": variant.shape, "weights": variant.weights, "without": variant.without}
    if variant.is_batch:
        return [names | {"work": batch_steps.LABEL} | batch_steps.time_steps(path, vocab, *repeats)]
    contexts = {label: max(CONTEXT, sum(WORKS.get(label, ()))) for label in labels}
    hidden = {"VKCORE_HIDE_FEATURES": variant.without} if variant.without in WITHOUT_FEATURES else {}
    rows = []
    for context in sorted(set(contexts.values())):
        own, start, results = [label for label in labels if contexts[label] == context], time.perf_counter(), {}
        with patch.dict(os.environ, hidden), vkcore.load(path, sizes={CONTEXT_SIZE: context}) as model:
            loaded = time.perf_counter()
            decoder = Decoder(model, context=context, prepare=new_lengths.LABEL in own)
            shared = names | {"load s": loaded - start, "prepare s": time.perf_counter() - loaded}
            if new_lengths.LABEL in own:
                results[new_lengths.LABEL] = new_lengths.time_lengths(
                    decoder, vocab, min(repeats.runs, 3), WARM_SECONDS
                )
            for label, work in WORKS.items():
                if label in own:
                    results[label] = time_work(decoder, work, vocab, repeats.of(work))
                    results[label]["dispatches"] = dispatches_of(decoder, work)
            shared["device MiB"] = model.stats["device_bytes"] / 2**20
        rows += [shared | {"work": label} | result for label, result in results.items()]
    return rows


def time_peer(path: Path, rows: list[Row], repeats: Repeats) -> None:
    """Adds llama.cpp's figures to the rows of one file, and its size."""
    works = [WORKS[row["work"]] for row in rows if row["work"] in WORKS]
    rates = {}
    for own in {repeats.of(work) for work in works}:
        rates |= llama_cpp_peer.tokens_per_second(path, [work for work in works if repeats.of(work) == own], *own)
    for row in rows:
        row["file MiB"] = path.stat().st_size / 2**20
        if row["work"] in WORKS:
            row["llama.cpp"] = rates[WORKS[row["work"]]]
        else:
            row["llama.cpp ms"] = llama_cpp_peer.prompt_milliseconds(path, row["lengths"], min(repeats.runs, 3))


def measure(wanted: dict[Variant, list[str]], folder: Path, options: argparse.Namespace) -> list[Row]:
    """Finishes one file's rows before it begins the next, so that an interrupted run leaves whole rows in --json."""
    repeats, rows = Repeats(options.rounds, options.runs), []
    for source in dict.fromkeys(Variant(*variant[:2]) for variant in wanted):
        own = {
            item: time_ours(item, folder, labels, repeats) for item, labels in wanted.items() if item[:2] == source[:2]
        }
        progress(f"{source.shape} {source.weights}: timed")
        if options.peer and source.weights != OWN and source in own:
            time_peer(source.gguf(folder), own[source], repeats)
            progress("timed llama.cpp")
        timed = [row for some in own.values() for row in some]
        errors = logit_errors(SHAPES[source.shape], source.weights, [row.pop("checks") for row in timed])
        rows += [row | {"logit error": error} for row, error in zip(timed, errors, strict=True)]
        progress("checked")
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1) + "\n")
    return rows


def print_rates(rows: list[Row]) -> None:
    names = ["shape", "weights", "without", "work"]
    columns = [*names, "vkcore", "llama.cpp", "ratio", "logit error", "dispatches", "re-recorded", "device MiB"]
    print(f"| {' | '.join(columns)} | file MiB |\n" + "|---" * (len(columns) + 1) + "|")
    for row in rows:
        peer = f"{row['llama.cpp']:,.0f} | {row['ours'] / row['llama.cpp']:.2f}" if "llama.cpp" in row else " | "
        checks = f"{row['logit error']:.1e} | {row['dispatches']} | {row['re-recorded']} | {row['device MiB']:,.0f}"
        size = f"{row['file MiB']:,.0f}" if "file MiB" in row else ""
        print(f"| {' | '.join(row[name] for name in names)} | {row['ours']:,.0f} | {peer} | {checks} | {size} |")


def read_rows(texts: list[str], ablate: bool) -> dict[Variant, list[str]]:
    """The work that is wanted of each variant. Raises ValueError for a name that is unknown."""
    wanted: dict[Variant, list[str]] = {}
    for text in texts:
        shape, kinds, works = (*text.split(":", 2), "", "")[:3]
        kinds, works = (kinds or "Q4_0").split(","), (works or "decode,prefill").split(",")
        for names, known in (([shape], SHAPES), (kinds, KINDS), (works, CHOICES)):
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"{unknown[0]!r} is none of {', '.join(known)}")
        for kind in kinds:
            if not gguf_files.fits(SHAPES[shape], kind):
                raise ValueError(f"the rows of {shape} are not whole blocks of {kind}")
            for work in works:
                is_ablated = ablate and CHOICES[work] in WORKS
                for without in ("", *WITHOUT_PLUGINS, *WITHOUT_FEATURES) if is_ablated else ("",):
                    wanted.setdefault(Variant(shape, kind, without, work == "batch"), []).append(CHOICES[work])
    return wanted


def main() -> None:
    names = f"shapes: {', '.join(SHAPES)}\nweights: {', '.join(KINDS)}\nwork: {', '.join(CHOICES)}"
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=names, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=ALL_ROWS, metavar="SHAPE[:WEIGHTS[:WORK]]")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="do not run llama-bench")
    parser.add_argument(
        "--ablate", nargs="?", const="", metavar="SHAPE", help="also time SHAPE, or all rows, with each part off"
    )
    parser.add_argument("--rounds", type=int, default=3, help="a figure is the best of this many rounds")
    parser.add_argument("--runs", type=int, default=7, help="a round is the median of this many runs")
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--keep", type=Path, help="leave the files and programs in this folder")
    parser.add_argument("--reuse", action="store_true", help="use those that --keep left there before")
    parser.add_argument("--prepare-only", action="store_true", help="fill the folder of --keep, and time nothing")
    options = parser.parse_args()
    try:
        wanted = read_rows(options.rows, ablate=options.ablate == "")
        if options.ablate:
            wanted = read_rows([options.ablate], ablate=True) | wanted
    except ValueError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for variant in () if options.reuse else wanted:
            variant.gguf(folder).unlink(missing_ok=True)
            variant.program(folder).unlink(missing_ok=True)
        prepare(wanted, folder)
        rows = [] if options.prepare_only else measure(wanted, folder, options)
    for labels, print_table in (
        (WORKS, print_rates),
        ([new_lengths.LABEL], new_lengths.print_table),
        ([batch_steps.LABEL], batch_steps.print_table),
    ):
        if own := [row for row in rows if row["work"] in labels]:
            print_table(own)
    if not all(row["logit error"] < TOLERANCE for row in rows):
        raise SystemExit("The logits of a timed run are wrong.")


if __name__ == "__main__":
    main()
