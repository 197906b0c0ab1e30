"""Mean KL divergence from float32 of SmolLM2-135M at int4 through vkcore, beside PyTorch on GGUF's Q4_0 weights.

    python benchmarks/quality.py [TEXT_FILE]

The default text is English prose that every Python has: the language reference's pages in `pydoc_data`.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import vkcore

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW, WINDOWS = 256, 4


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(ids, use_cache=False).logits[0]


@torch.no_grad()
def main() -> None:
    text = (
        Path(sys.argv[1]).read_text(encoding="utf-8-sig") if len(sys.argv) > 1 else topics["objects"] + topics["naming"]
    )
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())).input_ids[: WINDOW * WINDOWS])
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, 1, WINDOW)
    model = Logits(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)).eval()
    exact = torch.cat([model(window) for window in windows]).log_softmax(-1)

    def divergence(run: torch.nn.Module | vkcore.Model) -> float:
        logits = torch.cat([run(window) for window in windows])
        return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())

    with vkcore.load(vkcore.compile(model, (windows[0],), quantize="int4", precision="fp16", fallback=False)) as loaded:
        ours = divergence(loaded)
    kind = gguf.GGMLQuantizationType.Q4_0
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    peer = divergence(model)
    print(f"mean KL over {len(exact)} tokens: vkcore {ours:.4f}, Q4_0 {peer:.4f}, ratio {ours / peer:.3f}")


if __name__ == "__main__":
    main()
