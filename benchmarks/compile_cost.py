"""Wall time and peak host memory of loading, compiling at int4 and saving a language model, imports included.

python benchmarks/compile_cost.py [MODEL]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path


def main() -> None:
    start = time.perf_counter()
    from transformers import AutoModelForCausalLM
    from vk_llm.export import compile_decoder

    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto").eval()
    checkpoint = sum(weight.nbytes for weight in model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        compile_decoder(model, context=4096, quantize="int4", precision="fp16").save(Path(folder, "model.vkp"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{time.perf_counter() - start:.0f} s; peak {peak:,.0f} MiB for a checkpoint of {checkpoint / 2**20:,.0f} MiB"
    )


if __name__ == "__main__":
    main()
