"""The part of llm.py that writes GGUF files and compiles programs, in as many processes as there are cores."""

import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import batch_steps
import gguf_files
from decoder_shapes import POSITIONS, SHAPES
from llm_weights import OWN, quantized_model

CONTEXT = 4096  # unless the work needs more
FUSIONS = ("kept-rows", "merge-projections", "prologues", "epilogues", "chains")
WITHOUT_PLUGINS = ["vk-fusion", *(f"vk-fusion:{name}" for name in FUSIONS), "vk-attention", "vk-attention:cache-write"]
WITHOUT_PLUGINS += ["vk-rope", "vk-prepack", "vk-squeeze"]
WITHOUT_FEATURES = ["dot", "matrix"]


class Variant(NamedTuple):
    shape: str
    weights: str
    without: str = ""
    is_batch: bool = False

    def gguf(self, folder: Path) -> Path:
        return folder / f"{self.shape}-{self.weights}.gguf"

    def program(self, folder: Path) -> Path:
        """Variants that lack only a device feature share the plain program."""
        disabled = f"-{self.without.replace(':', '-')}" if self.without in WITHOUT_PLUGINS else ""
        return folder / f"{self.shape}-{self.weights}{disabled}{'-batch' * self.is_batch}.vkp"


def progress(text: str) -> None:
    print(time.strftime("%X"), text, file=sys.stderr, flush=True)


def prepare(variants: Collection[Variant], folder: Path) -> None:
    """Makes the files that the folder lacks. Each program is begun as soon as its GGUF file is written."""
    programs = {variant.program(folder): variant for variant in variants if variant.without not in WITHOUT_FEATURES}
    missing = [variant for path, variant in programs.items() if not path.exists()]
    sources = {Variant(*variant[:2]) for variant in variants}
    cores = os.cpu_count() or 1
    threads = max(1, cores // max(len(missing), 1))
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        unwritten = {source for source in sources if source.weights != OWN and not source.gguf(folder).exists()}
        writes = {pool.submit(_write, source, folder): source for source in unwritten}
        jobs = [pool.submit(_compile, item, folder, threads) for item in missing if Variant(*item[:2]) not in unwritten]
        for write in as_completed(writes):
            write.result()
            jobs += [pool.submit(_compile, item, folder, threads) for item in missing if item[:2] == writes[write][:2]]
        for job in jobs:
            job.result()


def _write(variant: Variant, folder: Path) -> None:
    unfinished = variant.gguf(folder).with_suffix(".part")
    gguf_files.write_model(SHAPES[variant.shape], variant.weights, unfinished)
    unfinished.rename(variant.gguf(folder))


def _compile(variant: Variant, folder: Path, threads: int) -> None:
    import torch
    from vk_llm.export import compile_decoder

    torch.set_num_threads(threads)
    start = time.perf_counter()
    model = quantized_model(SHAPES[variant.shape], variant.weights, variant.gguf(folder))
    loaded = time.perf_counter()
    options: dict[str, Any] = {"precision": "fp16", "fallback": False, "disable": variant.without.split()}
    if variant.is_batch:
        program = batch_steps.compile_step(model, **options)
    else:  # As on the command line, the program can be loaded with any context that the model has positions for.
        program = compile_decoder(model, context=CONTEXT, max_context=POSITIONS, **options)
    program.save(path := variant.program(folder))
    times = f"read in {loaded - start:.0f} s, compiled and saved in {time.perf_counter() - loaded:.0f} s"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    progress(f"{path.stem}: {times}; its process has held at most {peak:,.0f} MiB")
