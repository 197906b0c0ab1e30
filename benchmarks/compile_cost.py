"""Time and peak host memory of loading a language model, compiling it at int4 and saving it, imports included.

python benchmarks/compile_cost.py [MODEL] [--calibrate]

MODEL is a hub name, a folder, or one of the shapes in decoder_shapes.py, which gets random weights. Afterwards the same
module is exported with nothing but `torch.export.export`, to show what compiling costs beside that.
With --calibrate the model first samples text, and is then quantized with that as its calibration.
"""

import argparse
import resource
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

OUTSIDE_COMPILING = ("importing", "loading", "sampling text", "saving", "bare export")


class Stopwatch:
    def __init__(self) -> None:
        self.stages: dict[str, tuple[float, float]] = {}  # seconds on the clock, and of CPU time
        self._stage, self._start = "importing", (time.perf_counter(), time.process_time())

    def begin(self, stage: str) -> None:
        now, (wall, cpu) = (time.perf_counter(), time.process_time()), self.stages.get(self._stage, (0, 0))
        self.stages[self._stage] = wall + now[0] - self._start[0], cpu + now[1] - self._start[1]
        self._stage, self._start = stage.partition(",")[0], now  # a comma is followed by how far the stage has got

    def total(self, *left_out: str) -> tuple[float, float]:
        walls, cpus = zip(*(times for stage, times in self.stages.items() if stage not in left_out), strict=True)
        return sum(walls), sum(cpus)


def load_model(name: str) -> Any:
    import torch
    from decoder_shapes import SHAPES, float_model, float_pool
    from transformers import AutoModelForCausalLM

    if name not in SHAPES:
        return AutoModelForCausalLM.from_pretrained(name, dtype="auto").eval()
    pool = cache(lambda cols: torch.from_numpy(float_pool(cols)).bfloat16())
    model = float_model(SHAPES[name], lambda _, cols: pool(cols))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--calibrate", action="store_true")
    given, watch = parser.parse_args(), Stopwatch()
    import torch
    from vk_llm.calibration import sample_text
    from vk_llm.export import compile_decoder

    watch.begin("loading")
    model = load_model(given.model)
    checkpoint = sum(weight.nbytes for weight in model.parameters())
    texts = sample_text(model, None, watch.begin) if given.calibrate else None
    options = {"quantize": "int4", "precision": "fp16", "calibration": texts}
    if given.calibrate:  # The commands give this too. It lets calibration use a short cache.
        options["max_context"] = model.config.max_position_embeddings
    watch.begin("preparing")
    with mock.patch("torch.export.export", wraps=torch.export.export) as export:
        program = compile_decoder(model, context=4096, progress=watch.begin, **options)
    watch.begin("saving")
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "model.vkp"))
        bits = 8 * Path(folder, "model.vkp").stat().st_size / sum(weight.numel() for weight in model.parameters())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    watch.begin("bare export")
    # Compiling may export smaller modules too, so take the call with the most weights.
    call = max(export.call_args_list, key=lambda call: sum(weight.numel() for weight in call.args[0].parameters()))
    with torch.no_grad():
        torch.export.export(*call.args, **call.kwargs)
    watch.begin("done")

    bare, compiling = watch.stages["bare export"], watch.total(*OUTSIDE_COMPILING)
    rows = {**watch.stages, "all but bare export": watch.total("bare export"), "compile_decoder": compiling}
    print(f"{'':24}{'seconds':>8}{'of CPU':>8}")
    for name, (wall, cpu) in rows.items():
        print(f"{name:24}{wall:8.1f}{cpu:8.1f}")
    print(f"{'over bare export':24}{compiling[0] / bare[0]:8.2f}{compiling[1] / bare[1]:8.2f}")
    print(f"peak {peak:,.0f} MiB for a checkpoint of {checkpoint / 2**20:,.0f} MiB")
    print(f"the file has {bits:.2f} bits a weight")


if __name__ == "__main__":
    main()
