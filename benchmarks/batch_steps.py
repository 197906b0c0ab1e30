"""The part of llm.py that decodes several sequences in step, as a static batch, beside one sequence alone."""

import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from decoder_shapes import cache_argument

import vkcore

LABEL = "batch"
SIZES, STEPS, CONTEXT = (1, 8, 32), 128, 256


def compile_step(model: Any, **options: Any) -> vkcore.Program:
    """A program that takes a position, and gives each sequence's next token. Its batch is chosen when it is loaded."""
    import torch
    from transformers import Cache
    from vk_llm.kv_cache import CacheLayer

    config, example = model.config, 3  # torch.export fixes a size whose example is 1

    class Step(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model
            self.layers = torch.nn.ModuleList(torch.nn.Module() for _ in range(config.num_hidden_layers))
            shape = (example, config.num_key_value_heads, CONTEXT, config.head_dim)
            for layer in self.layers:
                layer.register_buffer("key_cache", torch.zeros(shape))
                layer.register_buffer("value_cache", torch.zeros(shape))
            self.register_buffer("tokens", torch.zeros((example, 1), dtype=torch.int64))
            self.register_buffer("logits", torch.zeros(example, config.vocab_size))

        def forward(self, position: torch.Tensor) -> torch.Tensor:
            cache = Cache([CacheLayer(layer, CONTEXT, position, position[0], None) for layer in self.layers])
            logits = model(self.tokens, position_ids=position[None], **{cache_argument(model): cache}).logits[:, 0]
            tokens = logits.argmax(-1, keepdim=True)
            self.logits.copy_(logits)
            self.tokens.copy_(tokens)
            return tokens

    step, batch = Step(), torch.export.Dim("batch", min=1, max=max(SIZES))
    buffers = {name: {0: batch} for name, _ in step.named_buffers() if not name.startswith("model.")}
    return vkcore.compile(step, (torch.tensor([0]),), dynamic_buffers=buffers, **options)


def time_steps(path: Path, vocab: int, rounds: int, runs: int) -> dict[str, Any]:
    positions = np.arange(STEPS)[:, None]
    milliseconds, checks = [], []
    for size in SIZES:
        first = np.random.default_rng(size).integers(vocab, size=(size, 1))
        with vkcore.load(path, sizes={"batch": size}) as model:

            def run(model: vkcore.Model = model, first: np.ndarray = first) -> tuple[float, np.ndarray]:
                model.write_buffer("tokens", first)
                start, tokens = time.perf_counter(), [first]
                queued = model.submit(positions[0])
                for position in positions[1:]:
                    running, queued = queued, model.submit(position)
                    tokens.append(running.result())
                queued.result()
                return 1000 * (time.perf_counter() - start) / STEPS, np.concatenate(tokens, 1)

            _, ids = run()
            milliseconds.append(min(statistics.median(run()[0] for _ in range(runs)) for _ in range(rounds)))
            logits = model.read_buffer("logits")
            checks += [(ids[row].tolist(), logits[row]) for row in {0, size // 2, size - 1}]
    return {"sizes": SIZES, "step ms": milliseconds, "checks": checks}


def print_table(rows: list[dict[str, Any]]) -> None:
    print(
        "\n| shape | weights | sequences | ms a step | over a step of one | tokens/s | logit error |\n"
        + "|---" * 7
        + "|"
    )
    for row in rows:
        for size, step in zip(row["sizes"], row["step ms"], strict=True):
            figures = f"{step:.2f} | {step / row['step ms'][0]:.2f} | {1000 * size / step:,.0f}"
            print(f"| {row['shape']} | {row['weights']} | {size} | {figures} | {row['logit error']:.1e} |")
