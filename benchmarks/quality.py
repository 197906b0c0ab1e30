"""Mean KL divergence from float32 of a language model in each of vkcore's quantized modes, beside GGUF files of it.

    python benchmarks/quality.py [--model MODEL] [--text FILE] [--modes MODE ...] [--gguf FILE ...]

vkcore's modes run on the Vulkan device with precision="fp16". GGUF's weights run in PyTorch, in float32. The baseline
has every matrix rounded to Q4_0, whereas llama.cpp's file of that name gives the head more bits. Bits a weight count
the whole file, which for GGUF includes the tokenizer.

The default text is English prose that every Python has: the language reference's pages in `pydoc_data`. Calibration
sees only text that the model samples itself, as with `vkcore generate --calibrate`.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import gguf
import torch
import vk_gguf
from transformers import AutoModelForCausalLM, AutoTokenizer
from vk_llm.building import codec_of
from vk_llm.calibration import sample_text

import vkcore

WINDOW, WINDOWS = 256, 4
MODES = ("int4", "int4-calibrated", "int8")


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits[0]


def load(name: str, dtype: Any = torch.float32) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def as_q4_0(model: Any) -> Any:
    kind = gguf.GGMLQuantizationType.Q4_0
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    return model


def compile_mode(mode: str, name: str, tokenizer: Any, example: torch.Tensor) -> vkcore.Program:
    bits, _, calibrated = mode.partition("-")
    options: dict[str, Any] = {"quantize": bits, "precision": "fp16", "fallback": False}
    if calibrated:
        texts = sample_text(load(name, "auto"), codec_of(tokenizer, None))
        options["calibration"] = [(torch.tensor([text]),) for text in texts]
    shapes = ({1: torch.export.Dim("length", min=2, max=WINDOW)},)
    return vkcore.compile(Logits(load(name)).eval(), (example,), dynamic_shapes=shapes, **options)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--modes", nargs="*", choices=MODES, default=MODES)
    parser.add_argument("--gguf", nargs="*", type=Path, default=[], help="files of the same model")
    given = parser.parse_args()

    text = given.text.read_text(encoding="utf-8-sig") if given.text else topics["objects"] + topics["naming"]
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    ids = torch.tensor(tokenizer(" ".join(text.split())).input_ids[: WINDOW * WINDOWS])
    if len(ids) < WINDOW:
        parser.error(f"the text needs at least {WINDOW} tokens")
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)
    model = Logits(load(given.model))
    count = sum(weight.numel() for weight in model.parameters())
    exact = torch.cat([model(window) for window in windows]).log_softmax(-1)

    def divergence(run: Callable[[torch.Tensor], torch.Tensor]) -> float:
        logits = torch.cat([run(window) for window in windows])
        return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())

    baseline = divergence(as_q4_0(model))
    del model

    def show(name: str, size: float, value: float) -> None:
        print(f"| {name} | {8 * size / count:.2f} | {value:.4f} | {value / baseline:.3f} |", flush=True)

    print(f"{given.model}, {len(exact)} tokens\n\n| weights | bits a weight | mean KL | over Q4_0 |\n|---|---|---|---|")
    show("Q4_0, every matrix", count * 4.5 / 8, baseline)
    for path in given.gguf:
        show(path.name, path.stat().st_size, divergence(Logits(vk_gguf.load_model(path).float())))
    for mode in given.modes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.vkp")
            compile_mode(mode, given.model, tokenizer, windows[0]).save(path)
            with vkcore.load(path) as loaded:
                show(f"vkcore {mode}", path.stat().st_size, divergence(loaded))


if __name__ == "__main__":
    main()
