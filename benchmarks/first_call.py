"""A model's first call from cold caches, and what copying its inputs from the host adds to a steady call.

    python benchmarks/first_call.py [--batch 32] [--keep FOLDER] [resnet-50] [vit-base] [bert-base]

Each model is timed in a new process, with an empty pipeline cache and with the driver's own cache turned off. The cost
of the copies is a steady call with arrays, less one with DeviceTensors. `--keep` keeps the compiled models, or uses
those that are there.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from contest import median_milliseconds
from encoders import ROWS
from networks import build

import vkcore

COLD = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}


def compile_to(name: str, batch: int, path: Path) -> None:
    module, inputs = build(name, batch)
    vkcore.compile(module, (), inputs, precision="fp16", fallback=False).save(path)
    np.savez(path.with_suffix(".npz"), **inputs)


def measure(path: Path) -> str:
    arrays = dict(np.load(path.with_suffix(".npz")))
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(COLD, VKCORE_CACHE=cache)
        with vkcore.load(path, check=False) as model:
            start = time.perf_counter()
            model(**arrays)
            first, steady = time.perf_counter() - start, median_milliseconds(lambda: model(**arrays), 1)
            text = f"{path.stem}: first call {first:.2f} s; steady call {steady:.2f} ms"
            if not hasattr(model, "to_device"):  # so that an earlier release can be timed beside this one
                return text
            tensors = {name: model.to_device(array) for name, array in arrays.items()}
            return f"{text}, of which copies {steady - median_milliseconds(lambda: model(**tensors), 1):.2f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--keep", type=Path)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(options.keep or folder, f"{name}-{options.batch}.vkp") for name in options.models}
        with ProcessPoolExecutor(len(paths), context) as pool:
            missing = {name: path for name, path in paths.items() if not path.exists()}
            list(pool.map(compile_to, missing, [options.batch] * len(missing), missing.values()))
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            for line in pool.map(measure, paths.values()):
                print(line, flush=True)


if __name__ == "__main__":
    main()
