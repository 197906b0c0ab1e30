"""What a shape that was never seen costs BERT-base, over one that was: the time to plan and record it.

python benchmarks/new_shapes.py [--file MODEL.vkp] [--plan-only]

It calls the model once at each of 120 lengths from 8 to 512, in random order, and then again. Every pipeline is created
beforehand, by another model that runs the same lengths. `--file` keeps the compiled model, or uses the one that is
there. `--plan-only` times `prepare` in place of calls, which suits a software driver.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import vkcore

LENGTHS = np.random.default_rng(0).choice(np.arange(8, 513), 120, replace=False).tolist()
TOLERANCE = 1e-2  # of the largest value that eager PyTorch gives in fp32


def inputs(length: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(length).integers(30_000, size=(1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def compile_to(path: Path) -> None:
    """Beside the program it saves what eager PyTorch gives at the last length."""
    import torch
    import transformers

    torch.manual_seed(0)
    module, length = transformers.BertModel(transformers.BertConfig()).eval(), torch.export.Dim("length", max=512)
    example = {name: torch.from_numpy(array) for name, array in inputs(LENGTHS[-1]).items()}
    shapes = {name: {1: length} for name in example}
    vkcore.compile(module, (), example, shapes, precision="fp16", fallback=False).save(path)
    with torch.no_grad():
        np.save(path.with_suffix(".npy"), module(**example).last_hidden_state)


def milliseconds(model: vkcore.Model, length: int, plan_only: bool) -> float:
    arguments, start = inputs(length), time.perf_counter()
    model.prepare([arguments]) if plan_only else model(**arguments)
    return 1000 * (time.perf_counter() - start)


def measure(path: Path, plan_only: bool) -> None:
    with vkcore.load(path, check=False) as warm, vkcore.load(path, check=False) as model:
        for length in LENGTHS:
            milliseconds(warm, length, plan_only)
        first, seen = [], []
        for length in LENGTHS:
            first.append(milliseconds(model, length, plan_only))
            seen.append(min(milliseconds(model, length, plan_only) for _ in range(2)))
        again = [milliseconds(model, length, plan_only) for length in LENGTHS]
        actual, expected = model(**inputs(LENGTHS[-1]))["last_hidden_state"], np.load(path.with_suffix(".npy"))
    for label, times in (("a new length", first), (f"the same after {len(LENGTHS)} others", again)):
        extra = [time - steady for time, steady in zip(times, seen, strict=True)]
        print(f"{label}: median {statistics.median(extra):.2f} ms more than a steady call, worst {max(extra):.2f} ms")
    error = np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()
    print(f"a steady call: median {statistics.median(seen):.2f} ms; error {error:.1e}")
    if not error < TOLERANCE:
        raise SystemExit("The result is wrong.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--file", type=Path)
    parser.add_argument("--plan-only", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = options.file or Path(folder, "bert.vkp")
        if not path.exists():
            compile_to(path)
        measure(path, options.plan_only)


if __name__ == "__main__":
    main()
