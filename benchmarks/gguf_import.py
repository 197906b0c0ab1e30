"""The time and the host memory that reading a GGUF file takes, and with --compile the device memory of its program.

python benchmarks/gguf_import.py FILE.gguf [--compile]
"""

import argparse
import resource
import time
from pathlib import Path

from transformers import LlamaForCausalLM  # noqa: F401 - so that importing it is not measured
from vk_gguf.model import GgufModel
from vk_llm.export import compile_decoder

import vkcore

CONTEXT = 16  # so that the KV cache hardly counts


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    size, before, start = args.file.stat().st_size, peak_bytes(), time.perf_counter()
    cpu = time.process_time()
    module = GgufModel(args.file).load()
    seconds, growth = time.perf_counter() - start, peak_bytes() - before
    print(f"Read {size / 1e9:.2f} GB in {seconds:.1f} s, with {time.process_time() - cpu:.1f} s of CPU time.")
    print(f"Host memory grew by {growth / size:.2f} times the file.")
    if args.compile:
        start = time.perf_counter()
        program = compile_decoder(module, context=CONTEXT, precision="fp16", fallback=False)
        seconds, growth = time.perf_counter() - start, peak_bytes() - before
        print(f"Compiled in {seconds:.1f} s. Host memory grew by {growth / size:.2f} times the file.")
        with vkcore.load(program) as model:
            print(f"Device memory is {model.stats['device_bytes'] / size:.2f} times the file.")
