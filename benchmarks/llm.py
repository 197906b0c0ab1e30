"""Decode and prefill tokens/s of 4-bit Llamas, beside llama.cpp's Vulkan backend.

    python benchmarks/llm.py [SHAPE ...] [--no-peer] [--ablate SHAPE] [--json FILE]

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
FUSIONS = ("kept-rows", "merge-projections", "prologues", "epilogues", "chains")
WITHOUT_PLUGINS = ["vk-fusion", *(f"vk-fusion:{name}" for name in FUSIONS), "vk-attention", "vk-attention:cache-write"]
WITHOUT_PLUGINS += ["vk-rope", "vk-prepack", "vk-squeeze"]
WITHOUT_FEATURES = ["dot", "matrix"]


def progress(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr)


def works_of(name: str) -> dict[str, Work]:
    return {label: work for label, work in WORKS.items() if not work.depth or name in DEEP_SHAPES}


def context_of(name: str) -> int:
    return 4096 + 128 * (name in DEEP_SHAPES)


def compile_to(name: str, without: str, path: Path, threads: int) -> None:
    import torch
    from vk_llm.export import compile_decoder

    torch.set_num_threads(threads)
    options: dict[str, Any] = {"quantize": "int4", "precision": "fp16", "fallback": False, "disable": without.split()}
    compile_decoder(random_llama(SHAPES[name]), context=context_of(name), **options).save(path)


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
        "ids": ids + results[-1][-1][1][:-1],
        "logits": decoder.logits(),
    }


def time_ours(name: str, without: str, path: Path) -> list[dict[str, Any]]:
    hidden = {"VKCORE_HIDE_FEATURES": without} if without in WITHOUT_FEATURES else {}
    with patch.dict(os.environ, hidden), vkcore.load(path) as model:
        decoder = Decoder(model, context=context_of(name))
        repeats = (1, 3) if without or name == "tiny" else (ROUNDS, RUNS)
        rows = [
            {"shape": name, "without": without, "work": label} | time_work(decoder, work, SHAPES[name].vocab, *repeats)
            for label, work in works_of(name).items()
        ]
        return [row | {"device MiB": model.stats["device_bytes"] / 2**20} for row in rows]


def check_logits(name: str, rows: list[dict[str, Any]]) -> None:
    """Replaces each row's ids and logits with their error against eager float32 PyTorch on Q4_0-rounded weights."""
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
    for row in rows:
        with torch.no_grad():
            expected = (
                model(torch.tensor([row.pop("ids")], device=device), logits_to_keep=1).logits[0, -1].cpu().numpy()
            )
        row["logit error"] = float(np.abs(row.pop("logits") - expected).max() / np.abs(expected).max())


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
    rows = [row for key, path in paths.items() for row in time_ours(*key, path)]
    progress("timed vkcore")
    for name in options.shapes if options.peer else ():
        rates = llama_cpp_peer.tokens_per_second(folder / f"{name}.gguf", works_of(name).values(), ROUNDS, RUNS)
        for row in rows:
            if row["shape"] == name and not row["without"]:
                row["llama.cpp"] = rates[WORKS[row["work"]]]
    progress("checking logits")
    for name in options.shapes:
        check_logits(name, [row for row in rows if row["shape"] == name])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "shapes", nargs="*", default=[name for name in SHAPES if name != "tiny"], help=", ".join(SHAPES)
    )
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
    print(
        "| shape | without | work | vkcore | llama.cpp | ratio | logit error | re-recorded | MiB |\n" + "|---" * 9 + "|"
    )
    for row in rows:
        peer = f"{row['llama.cpp']:,.0f} | {row['ours'] / row['llama.cpp']:.2f}" if "llama.cpp" in row else " | "
        checks = f"{row['logit error']:.1e} | {row['re-recorded']} | {row['device MiB']:,.0f}"
        print(f"| {row['shape']} | {row['without']} | {row['work']} | {row['ours']:,.0f} | {peer} | {checks} |")
    if not all(row["logit error"] < TOLERANCE for row in rows):
        raise SystemExit("The logits of a timed run are wrong.")


if __name__ == "__main__":
    main()
