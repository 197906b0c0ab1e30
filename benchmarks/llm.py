"""Tokens/s and time to the first token of quantized Llamas, beside llama.cpp's Vulkan backend.

    python benchmarks/llm.py [SHAPE ...] [--weights KIND ...] [--work WORK ...] [--no-peer] [--ablate SHAPE]

Both sides read the same GGUF file. The weights "int4" are vkcore's own, and have no peer. It times the loop that
`vkcore generate` runs, by the wall clock, and then checks that run's logits against PyTorch on the dequantized weights.
All compiling is over before any timing starts.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import gguf_files
import llama_cpp_peer
import new_lengths
import numpy as np
from llama_shapes import SHAPES, random_llama
from vk_llm.decoder import Decoder

import vkcore
from vkcore.program import container

ROUNDS, RUNS = 3, 7  # for both sides: the best of three rounds, each the median of seven runs
TOLERANCE = 0.02  # of the largest logit


class Work(NamedTuple):
    prompt: int
    new: int
    depth: int = 0


class Variant(NamedTuple):
    shape: str
    weights: str
    without: str = ""

    def path(self, folder: Path, suffix: str) -> Path:
        """Variants share a GGUF file, and those without a device feature share a program."""
        is_own = suffix == ".vkp" and self.without in WITHOUT_PLUGINS
        return folder / ("-".join(self if is_own else self[:2]).replace(":", "-") + suffix)


MAIN, OWN = "Q4_0", "int4"  # Only the main kind of weights is timed at depth, at new lengths, and with parts off.
WORKS = {"decode 128": Work(0, 128), "prefill 512": Work(512, 0), "decode 128 at depth 4096": Work(0, 128, 4096)}
DEEP_SHAPES = ("llama-3.2-1b", "tiny")
NEW_LENGTH_SHAPES = ("llama-3.2-1b", "llama-3.1-8b", "tiny")
CHOICES = dict(zip(("decode", "prefill", "deep", "lengths"), (*WORKS, new_lengths.LABEL), strict=True))
FUSIONS = ("kept-rows", "merge-projections", "prologues", "epilogues", "chains")
WITHOUT_PLUGINS = ["vk-fusion", *(f"vk-fusion:{name}" for name in FUSIONS), "vk-attention", "vk-attention:cache-write"]
WITHOUT_PLUGINS += ["vk-rope", "vk-prepack", "vk-squeeze"]
WITHOUT_FEATURES = ["dot", "matrix"]


def progress(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr)


def works_of(variant: Variant, wanted: list[str]) -> dict[str, Work]:
    is_deep = variant.shape in DEEP_SHAPES and variant.weights == MAIN
    return {label: work for label, work in WORKS.items() if label in wanted and (is_deep or not work.depth)}


def context_of(name: str) -> int:
    return 4096 + 128 * (name in DEEP_SHAPES)


def model_of(variant: Variant, folder: Path) -> Any:
    from vk_gguf import load_model

    return random_llama(SHAPES[variant.shape]) if variant.weights == OWN else load_model(variant.path(folder, ".gguf"))


def compile_to(variant: Variant, folder: Path, threads: int) -> None:
    import torch
    from vk_llm.export import compile_decoder

    torch.set_num_threads(threads)
    model, start = model_of(variant, folder), time.perf_counter()
    options: dict[str, Any] = {"precision": "fp16", "fallback": False, "disable": variant.without.split()}
    options["quantize"] = OWN if variant.weights == OWN else None
    # As on the command line, the program can be loaded with any context that the model has positions for.
    options["max_context"] = model.config.max_position_embeddings
    compile_decoder(model, context=context_of(variant.shape), **options).save(variant.path(folder, ".vkp"))
    progress(f"compiled {' '.join(variant)} in {time.perf_counter() - start:.0f} s")


def time_work(decoder: Decoder, work: Work, vocab: int, rounds: int, runs: int) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(vocab, size=work.depth + (work.prompt or 1)).tolist()
    if work.depth:
        list(decoder.generate(ids[: work.depth], 1))

    def run() -> tuple[float, list[int]]:
        start = time.perf_counter()
        tokens = list(decoder.generate(ids[work.depth :], work.new or 1, position=work.depth))
        return (work.prompt + work.new) / (time.perf_counter() - start), tokens

    run(), run()
    recordings = decoder.model.stats["recordings"]
    results = [[run() for _ in range(runs)] for _ in range(rounds)]
    return {
        "ours": max(statistics.median(rate for rate, _ in batch) for batch in results),
        "re-recorded": decoder.model.stats["recordings"] - recordings,
        "checks": [(ids + results[-1][-1][1][:-1], decoder.logits())],
    }


def time_ours(variant: Variant, folder: Path, wanted: list[str]) -> list[dict[str, Any]]:
    name, weights, without = variant
    hidden = {"VKCORE_HIDE_FEATURES": without} if without in WITHOUT_FEATURES else {}
    vocab, is_quick, start = SHAPES[name].vocab, bool(without) or name == "tiny", time.perf_counter()
    with patch.dict(os.environ, hidden), vkcore.load(variant.path(folder, ".vkp")) as model:
        loaded = time.perf_counter()
        has_lengths = new_lengths.LABEL in wanted and name in NEW_LENGTH_SHAPES and (weights, without) == (MAIN, "")
        decoder = Decoder(model, context=context_of(name), prepare=has_lengths)
        shared = {
            **variant._asdict(),
            "load s": loaded - start,
            "prepare s": time.perf_counter() - loaded,
        }
        results = {}
        if has_lengths:
            results[new_lengths.LABEL] = new_lengths.time_lengths(
                decoder, vocab, 1 if is_quick else new_lengths.REPEATS
            )
        for label, work in works_of(variant, wanted).items():
            results[label] = time_work(decoder, work, vocab, *((1, 3) if is_quick else (ROUNDS, RUNS)))
        shared["device MiB"] = model.stats["device_bytes"] / 2**20
        return [shared | {"work": label} | result for label, result in results.items()]


def time_peer(path: Path, rows: list[dict[str, Any]]) -> None:
    """Adds llama.cpp's figures to the rows of one file, and its size."""
    works = [WORKS[row["work"]] for row in rows if row["work"] in WORKS]
    rates = llama_cpp_peer.tokens_per_second(path, works, ROUNDS, RUNS)
    for row in rows:
        row["file MiB"] = path.stat().st_size / 2**20
        if row["work"] in WORKS:
            row["llama.cpp"] = rates[WORKS[row["work"]]]
        else:
            row["llama.cpp ms"] = llama_cpp_peer.prompt_milliseconds(path, row["lengths"], new_lengths.REPEATS)


def check_logits(variant: Variant, folder: Path, rows: list[dict[str, Any]]) -> None:
    """Replaces each row's checks, which are ids and logits, with their largest error against eager PyTorch.

    The reference runs in float32, on the floats that the quantized weights stand for.
    """
    import torch
    from vk_linear4bit import dequantized

    device = "cuda" if torch.cuda.is_available() else "cpu"
    source, model = model_of(variant, folder), random_llama(SHAPES[variant.shape])

    notes = container.read(variant.path(folder, ".vkp")).report.notes

    def fill(name: str, weight: Any) -> None:
        data = source.get_submodule(name.removesuffix(".weight")).weight
        if variant.weights == OWN and data.ndim == 2:
            is_head = weight is model.lm_head.weight and any(" has 5 bits" in note for note in notes)
            data = dequantized(data, bits=5 if is_head else 4)
        weight.data = data.to(device).float()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fill, *zip(*model.named_parameters(), strict=True)))
    model.to(device)

    @torch.no_grad()
    def error(ids: list[int], logits: np.ndarray) -> float:
        expected = model(torch.tensor([ids], device=device), logits_to_keep=1).logits[0, -1].cpu().numpy()
        return np.abs(logits - expected).max() / np.abs(expected).max()

    for row in rows:
        row["logit error"] = float(np.max([error(*check) for check in row.pop("checks")]))


def measure(options: argparse.Namespace, folder: Path) -> list[dict[str, Any]]:
    kinds = options.weights or (*gguf_files.KINDS, OWN)
    plain = [Variant(name, kind) for name in options.shapes for kind in kinds if gguf_files.fits(SHAPES[name], kind)]
    files = [variant for variant in plain if variant.weights != OWN]
    variants = plain + [
        Variant(options.ablate, MAIN, part) for part in WITHOUT_PLUGINS + WITHOUT_FEATURES if options.ablate
    ]
    if not options.reuse:
        prepare(files, [variant for variant in variants if variant.without not in WITHOUT_FEATURES], folder)
    wanted = [CHOICES[choice] for choice in options.work or CHOICES]
    rows = {variant: time_ours(variant, folder, wanted) for variant in variants}
    progress("timed vkcore")
    for variant in files if options.peer else ():
        time_peer(variant.path(folder, ".gguf"), rows[variant])
    progress("checking logits")
    for variant in plain:
        check_logits(variant, folder, [row for other in variants if other[:2] == variant[:2] for row in rows[other]])
    return [row for own in rows.values() for row in own]


def prepare(files: list[Variant], programs: list[Variant], folder: Path) -> None:
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(lambda v: gguf_files.write_model(SHAPES[v.shape], v.weights, v.path(folder, ".gguf")), files))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(compile_to, item, folder, 1 if item.without else max(1, cores // 4)) for item in programs]
        random_llama(SHAPES["tiny"])  # imports what the check needs while the workers are busy
        for job in jobs:
            job.result()


def print_rates(rows: list[dict[str, Any]]) -> None:
    columns = ["shape", "weights", "without", "work", "vkcore", "llama.cpp", "ratio", "logit error", "re-recorded"]
    print(f"| {' | '.join(columns)} | device MiB | file MiB |\n" + "|---" * (len(columns) + 2) + "|")
    for row in rows:
        peer = f"{row['llama.cpp']:,.0f} | {row['ours'] / row['llama.cpp']:.2f}" if "llama.cpp" in row else " | "
        checks = f"{row['logit error']:.1e} | {row['re-recorded']} | {row['device MiB']:,.0f}"
        size = f"{row['file MiB']:,.0f}" if "file MiB" in row else ""
        print(f"| {' | '.join(row[name] for name in columns[:4])} | {row['ours']:,.0f} | {peer} | {checks} | {size} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "shapes", nargs="*", default=[name for name in SHAPES if name != "tiny"], help=", ".join(SHAPES)
    )
    parser.add_argument("--weights", action="append", choices=[*gguf_files.KINDS, OWN], help="may be repeated")
    parser.add_argument("--work", action="append", choices=CHOICES, help="time only this work; may be repeated")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="do not run llama-bench")
    parser.add_argument("--ablate", metavar="SHAPE", help="also time this shape with each optimisation off")
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--keep", type=Path, help="leave the compiled models in this folder")
    parser.add_argument("--reuse", action="store_true", help="time the models that --keep left there before")
    options = parser.parse_args()
    if options.ablate and MAIN not in (options.weights or [MAIN]):
        parser.error(f"--ablate needs the weights {MAIN}")
    if set(options.shapes) - SHAPES.keys() or options.ablate not in (None, *options.shapes):
        parser.error(f"shapes are {', '.join(SHAPES)}, and --ablate takes one of those being timed")
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(options, options.keep or Path(folder))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    if rates := [row for row in rows if row["work"] in WORKS]:
        print_rates(rates)
    if first_tokens := [row for row in rows if row["work"] not in WORKS]:
        new_lengths.print_table(first_tokens)
    if not all(row["logit error"] < TOLERANCE for row in rows):
        raise SystemExit("The logits of a timed run are wrong.")


if __name__ == "__main__":
    main()
