"""Checks that repeats of a prefill and of a greedy generation are bit-identical. A race shows only on a real GPU.

python benchmarks/repeatability.py FOLDER SHAPE ...     after `llm.py SHAPE ... --keep FOLDER`
"""

import sys

import numpy as np
from decoder_shapes import SHAPES
from llm_programs import CONTEXT
from vk_llm.decoder import Decoder

import vkcore

REPEATS = 200


def main() -> None:
    folder, *names = sys.argv[1:]
    counts = []
    for name in names:
        prompt = np.random.default_rng(0).integers(SHAPES[name].vocab, size=512)
        with vkcore.load(f"{folder}/{name}-Q4_0.vkp") as model:
            decoder = Decoder(model, context=CONTEXT)
            # The generation starts deep enough for attention to be split across workgroups.
            for label, ids, new in (("prefill 512", prompt, 1), ("generate 128", prompt[:100], 128)):
                results = {(*decoder.generate(ids, new), decoder.logits().tobytes()) for _ in range(REPEATS)}
                counts.append(len(results))
                print(f"{name}, {label}: {len(results)} distinct result(s) in {REPEATS} repeats")
    if set(counts) != {1}:
        raise SystemExit("The results are not repeatable.")


if __name__ == "__main__":
    main()
