"""Compares vk-gguf with llama.cpp itself on one file: token ids of awkward texts, and logits.

    python benchmarks/gguf_agreement.py [FILE.gguf]

With no file, it makes SmolLM2-135M-Instruct as Q4_K_M. llama.cpp's programs must be on the PATH. The reference is
llama.cpp in float32 on the file's weights. Its usual run, which rounds activations to 8 bits, is measured beside ours.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import llama_cpp_tools as peer
import numpy as np
import vk_gguf
from awkward_texts import TEXTS
from llama_to_gguf import convert
from vk_llm.decoder import Decoder
from vk_llm.export import compile_decoder

import vkcore

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 256
PROMPTS = ["The capital of France is", "def fibonacci(n):\n    if n < 2:\n        return", TEXTS[4], TEXTS[9]]
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}  # of the largest logit


def same_ids(path: Path) -> bool:
    codec = vk_gguf.load_codec(path)
    texts = [*TEXTS, "<|im_start|>user\nHi<|im_end|>\n", Path(__file__).read_text("utf-8")]
    theirs = [peer.token_ids(path, text) for text in texts]
    differing = [text for text, ids in zip(texts, theirs, strict=True) if codec.encode(text) != ids]
    print(f"Token ids agree on {len(texts) - len(differing)} of {len(texts)} texts ({sum(map(len, theirs))} tokens).")
    for text in differing:
        print(f"  they differ on {text!a:.100}")
    return not differing


def our_logits(path: Path, precision: str, prompts: list[list[int]]) -> np.ndarray:
    program = compile_decoder(vk_gguf.load_model(path), context=CONTEXT, precision=precision, fallback=False)
    with vkcore.load(program) as model:
        decoder, rows = Decoder(model, context=CONTEXT, prepare=False), []
        for ids in prompts:
            list(decoder.generate(ids, 1))
            rows.append(decoder.logits())
    return np.stack(rows)


def report(label: str, logits: np.ndarray, reference: np.ndarray) -> float:
    error = (np.abs(logits - reference).max(1) / np.abs(reference).max(1)).max()
    ours, theirs = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in np.array([logits, reference], float))
    divergence = (np.exp(theirs) * (theirs - ours)).sum(1).mean()
    same = (logits.argmax(1) == reference.argmax(1)).sum()
    print(f"{label:<20} largest error {error:.1e}   mean KL {divergence:.1e}   same token {same}/{len(logits)}")
    return error


def compare(path: Path) -> bool:
    agrees = same_ids(path)
    prompts, reference = zip(*(peer.last_logits(path, text, exact=True) for text in PROMPTS), strict=True)
    usual = np.stack([peer.last_logits(path, text, exact=False)[1] for text in PROMPTS])
    report("llama.cpp as usual", usual, np.stack(reference))
    for precision, tolerance in TOLERANCES.items():
        error = report(f"vkcore {precision}", our_logits(path, precision, list(prompts)), np.stack(reference))
        agrees &= bool(error <= tolerance)
    return agrees


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    with tempfile.TemporaryDirectory() as folder:
        file = parser.parse_args().file or peer.quantize(
            convert(MODEL, Path(folder, "f16.gguf")), Path(folder, "q4_k_m.gguf"), "Q4_K_M"
        )
        sys.exit(not compare(file))
