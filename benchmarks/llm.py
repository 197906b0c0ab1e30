"""Tokens/s and time to the first token of 4-bit Llamas, beside llama.cpp's Vulkan backend.

    python benchmarks/llm.py [SHAPE ...] [--work WORK ...] [--no-peer] [--ablate SHAPE] [--json FILE]

It times the loop that `vkcore generate` runs, by the wall clock, and then checks that run's logits against PyTorch on
the dequantized weights. All compiling is over before any timing starts.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import llama_cpp_peer
import new_lengths
import numpy as np
from llama_shapes import SHAPES, random_llama
from vk_llm.decoder import Decoder

import vkcore

ROUNDS, RUNS = 3, 7  # for both sides: the best of three rounds, each the median of seven runs
TOLERANCE = 0.02  # of the largest logit


class Work(NamedTuple):
    prompt: int
    new: int
    depth: int = 0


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


def works_of(name: str, wanted: list[str]) -> dict[str, Work]:
    works = {label: work for label, work in WORKS.items() if label in wanted}
    return {label: work for label, work in works.items() if not work.depth or name in DEEP_SHAPES}


def context_of(name: str) -> int:
    return 4096 + 128 * (name in DEEP_SHAPES)


def compile_to(name: str, without: str, path: Path, threads: int) -> None:
    import torch
    from vk_llm.export import compile_decoder

    torch.set_num_threads(threads)
    options: dict[str, Any] = {"quantize": "int4", "precision": "fp16", "fallback": False, "disable": without.split()}
    model = random_llama(SHAPES[name])
    # As on the command line, the program can be loaded with any context that the model has positions for.
    options["max_context"] = model.config.max_position_embeddings
    compile_decoder(model, context=context_of(name), **options).save(path)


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


def time_ours(name: str, without: str, path: Path, wanted: list[str]) -> list[dict[str, Any]]:
    hidden = {"VKCORE_HIDE_FEATURES": without} if without in WITHOUT_FEATURES else {}
    vocab, is_quick, start = SHAPES[name].vocab, bool(without) or name == "tiny", time.perf_counter()
    with patch.dict(os.environ, hidden), vkcore.load(path) as model:
        loaded = time.perf_counter()
        decoder = Decoder(model, context=context_of(name), prepare=not without)
        shared = {
            "shape": name,
            "without": without,
            "load s": loaded - start,
            "prepare s": time.perf_counter() - loaded,
        }
        results = {}
        if new_lengths.LABEL in wanted and name in NEW_LENGTH_SHAPES and not without:
            results[new_lengths.LABEL] = new_lengths.time_lengths(
                decoder, vocab, 1 if is_quick else new_lengths.REPEATS
            )
        for label, work in works_of(name, wanted).items():
            results[label] = time_work(decoder, work, vocab, *((1, 3) if is_quick else (ROUNDS, RUNS)))
        shared["device MiB"] = model.stats["device_bytes"] / 2**20
        return [shared | {"work": label} | result for label, result in results.items()]


def time_peer(path: Path, rows: list[dict[str, Any]]) -> None:
    """Adds llama.cpp's figures to the rows of one shape."""
    works = [WORKS[row["work"]] for row in rows if row["work"] in WORKS]
    rates = llama_cpp_peer.tokens_per_second(path, works, ROUNDS, RUNS)
    for row in rows:
        if row["work"] in WORKS:
            row["llama.cpp"] = rates[WORKS[row["work"]]]
        else:
            row["llama.cpp ms"] = llama_cpp_peer.prompt_milliseconds(path, row["lengths"], new_lengths.REPEATS)


def check_logits(name: str, rows: list[dict[str, Any]]) -> None:
    """Replaces each row's checks, which are ids and logits, with their largest error against eager PyTorch.

    The reference runs in float32, on weights that were rounded as Q4_0 rounds them.
    """
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = random_llama(SHAPES[name])
    for weight in model.parameters():
        weight.data = weight.to(device).float()
        if weight.ndim == 2:
            groups = weight.view(-1, 32)
            high, low = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
            scale = torch.where(high > -low, high, low) / -8
            groups.mul_(1 / scale).add_(8.5).floor_().clamp_(0, 15).sub_(8).mul_(scale.half())
    model.to(device)

    @torch.no_grad()
    def error(ids: list[int], logits: np.ndarray) -> float:
        expected = model(torch.tensor([ids], device=device), logits_to_keep=1).logits[0, -1].cpu().numpy()
        return np.abs(logits - expected).max() / np.abs(expected).max()

    for row in rows:
        row["logit error"] = float(np.max([error(*check) for check in row.pop("checks")]))


def measure(options: argparse.Namespace, folder: Path) -> list[dict[str, Any]]:
    variants = [(name, "") for name in options.shapes]
    variants += [(options.ablate, without) for without in WITHOUT_PLUGINS if options.ablate]
    paths = {variant: folder / f"{variant[0]}{variant[1].replace(':', '-')}.vkp" for variant in variants}
    cores = os.cpu_count() or 1
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(compile_to, *key, path, 1 if key[1] else max(1, cores // 3)) for key, path in paths.items()]
        for name in options.shapes if options.peer else ():
            jobs.append(pool.submit(llama_cpp_peer.write_model, SHAPES[name], folder / f"{name}.gguf"))
        random_llama(SHAPES["tiny"])  # imports what the check needs while the workers are busy
        for job in jobs:
            job.result()
    progress("compiled")
    paths |= {(options.ablate, feature): paths[options.ablate, ""] for feature in WITHOUT_FEATURES if options.ablate}
    wanted = [CHOICES[choice] for choice in options.work or CHOICES]
    rows = [row for key, path in paths.items() for row in time_ours(*key, path, wanted)]
    progress("timed vkcore")
    for name in options.shapes if options.peer else ():
        time_peer(folder / f"{name}.gguf", [row for row in rows if row["shape"] == name and not row["without"]])
    progress("checking logits")
    for name in options.shapes:
        check_logits(name, [row for row in rows if row["shape"] == name])
    return rows


def print_rates(rows: list[dict[str, Any]]) -> None:
    print(
        "| shape | without | work | vkcore | llama.cpp | ratio | logit error | re-recorded | MiB |\n" + "|---" * 9 + "|"
    )
    for row in rows:
        peer = f"{row['llama.cpp']:,.0f} | {row['ours'] / row['llama.cpp']:.2f}" if "llama.cpp" in row else " | "
        checks = f"{row['logit error']:.1e} | {row['re-recorded']} | {row['device MiB']:,.0f}"
        print(f"| {row['shape']} | {row['without']} | {row['work']} | {row['ours']:,.0f} | {peer} | {checks} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "shapes", nargs="*", default=[name for name in SHAPES if name != "tiny"], help=", ".join(SHAPES)
    )
    parser.add_argument("--work", action="append", choices=CHOICES, help="time only this work; may be repeated")
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="do not run llama-bench")
    parser.add_argument("--ablate", metavar="SHAPE", help="also time this shape with each optimisation off")
    parser.add_argument("--json", type=Path, help="write the rows to this file")
    parser.add_argument("--keep", type=Path, help="leave the compiled models in this folder")
    options = parser.parse_args()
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
