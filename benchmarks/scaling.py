"""Compile time, load time and memory of a small Llama, at ten times the layers and ten times the context.

    python benchmarks/scaling.py

Each case compiles in a new process and loads in another. Times are CPU seconds, less imports and one-time set-up.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import vkcore


def export(layers: int, context: int) -> Any:
    import torch
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=context,
    )
    model, sizes = transformers.LlamaForCausalLM(config).eval(), {"batch_size": 1, "max_cache_len": context}
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=sizes
    )
    length = torch.export.Dim("length", max=64)
    return TorchExportableModuleForDecoderOnlyLM(model, **sizes).export(
        input_ids=torch.zeros(1, 3, dtype=torch.int64),
        cache_position=torch.arange(3),
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        strict=False,
    )


def peak_mib() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def measure_compile(path: str, layers: int, context: int) -> dict[str, float]:
    vkcore.compile(export(1, context))
    start = time.process_time()
    vkcore.compile(export(layers, context), fallback=False).save(path)
    return {"compile s": time.process_time() - start, "compile MiB": peak_mib()}


def measure_load(path: str) -> dict[str, float]:
    for _ in range(2):  # the first round creates the pipelines
        start = time.process_time()
        with vkcore.load(path) as model:
            loaded = time.process_time()
            model(input_ids=np.zeros((1, 1), np.int64), cache_position=np.arange(1))
            figures = {"load s": loaded - start, "first call s": time.process_time() - loaded}
            figures["device MiB"] = model.stats["device_bytes"] / 2**20
    return figures | {"host MiB": peak_mib()}


def in_new_process(*args: object) -> dict[str, float]:
    command = [sys.executable, __file__, "--step", *map(str, args)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--step", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        path, *sizes = args.step
        print(json.dumps(measure_compile(path, *map(int, sizes)) if sizes else measure_load(path)))
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.vkp")
        for more_layers, more_context in ((1, 1), (10, 1), (1, 10)):
            layers, context = args.layers * more_layers, args.context * more_context
            figures = in_new_process(path, layers, context) | in_new_process(path)
            print(f"{layers} layers, context {context}:", ", ".join(f"{v:.2f} {k}" for k, v in figures.items()))


if __name__ == "__main__":
    main()
