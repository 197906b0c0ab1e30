"""Runs llama.cpp's own programs as references. They must be on the PATH: conda-forge's `llama.cpp` has them."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def run(*command: object) -> bytes:
    result = subprocess.run(list(map(str, command)), capture_output=True)
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr.decode(errors='replace')[-2000:]}")
    return result.stdout


def quantize(source: Path, target: Path, kind: str, *flags: str) -> Path:
    run("llama-quantize", *flags, source, target, kind)
    return target


def token_ids(model: Path, text: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        (prompt := Path(folder, "prompt")).write_bytes(text.encode())
        return json.loads(run("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def last_logits(model: Path, text: str, *, exact: bool, context: int = 256) -> tuple[list[int], np.ndarray]:
    """The text's token ids, and the logits that follow them, on the CPU.

    llama.cpp rounds activations to 8 bits to multiply them by quantized weights. `exact` avoids that: llama-quantize
    first widens the file to float32, and the KV cache is float32 too.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, flags = Path(name), ["-dev", "none", "-c", context, "--no-warmup", "--no-escape", "--save-logits"]
        if exact:
            model = quantize(model, folder / "wide.gguf", "F32", "--allow-requantize", "--pure")
            flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]
        run("llama-debug", "-m", model, "-p", text, "--logits-output-dir", folder, *flags)
        ids = np.fromfile(folder / f"llamacpp-{model.stem}-tokens.bin", np.int32).tolist()
        return ids, np.fromfile(folder / f"llamacpp-{model.stem}.bin", np.float32)
