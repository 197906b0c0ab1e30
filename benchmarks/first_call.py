"""A model's first call from cold caches, and what copying its inputs from the host adds to a steady call.

    python benchmarks/first_call.py [--batch 32] [--keep FOLDER] [resnet-50] [vit-base] [bert-base] [llama-3.2-1b]

Each model is timed in a new process, with an empty pipeline cache and with the driver's own cache turned off. The cost
of the copies is a steady call with arrays, less one with DeviceTensors. `--keep` keeps the compiled models, or uses
those that are there.

A shape of decoder_shapes.py is compiled at int4, and timed to its first token as `vkcore generate` runs it: with a
short prompt, a long one, and after preparing for every length, as a chat does.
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
from decoder_shapes import SHAPES
from encoders import ROWS
from llm_programs import CONTEXT
from llm_weights import OWN, quantized_model
from networks import build
from vk_llm.decoder import Decoder

import vkcore

COLD = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
PROMPTS = (20, 512, None)


def compile_to(name: str, batch: int, path: Path) -> None:
    if name in SHAPES:
        from vk_llm.export import compile_decoder

        compile_decoder(quantized_model(SHAPES[name], OWN, path), context=CONTEXT, precision="fp16").save(path)
        return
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


def measure_decoder(path: Path, prompt: int | None) -> str:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(COLD, VKCORE_CACHE=cache)
        with vkcore.load(path, check=False) as model:
            decoder, start = Decoder(model, context=CONTEXT, prepare=False), time.perf_counter()
            ends: list[float] = []
            decoder.prepare(prompt, lambda *_: ends.append(time.perf_counter() - start))
            list(decoder.generate([1] * (prompt or 1), 1))
            first = time.perf_counter() - start
    pipelines = f"{len(ends)} pipelines, ready after {max(ends):.2f} s"
    return f"{path.stem}, {prompt or 'any number of'} tokens: first call {first:.2f} s; {pipelines}"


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
            for name, path in paths.items():
                if name in SHAPES:
                    print(*pool.map(measure_decoder, [path] * len(PROMPTS), PROMPTS), sep="\n", flush=True)
                else:
                    print(pool.submit(measure, path).result(), flush=True)


if __name__ == "__main__":
    main()
