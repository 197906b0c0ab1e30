"""Milliseconds of larger calls in fp16, host to host, beside PyTorch replaying a CUDA graph.

    python benchmarks/cuda_graphs.py [--profile] [--keep FOLDER [--prepare]] [MODEL ...]

The models are ViT-B/16 and BERT-base (128 tokens) at batch 32, Whisper-small's encoder, and Stable Diffusion 1.5's UNet
(batch 2) and VAE decoder, which need `diffusers`. Weights are random, so nothing is downloaded. Both sides take and
give float32 in ordinary host memory, and both also report their time without those copies.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from contest import Row, Run, main, median_milliseconds
from networks import build, results_of


def with_cuda_graph(name: str, batch: int, options: argparse.Namespace) -> tuple[Run, Callable[[], str]]:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    with torch.device("cuda"):  # Random weights are far quicker to make there.
        module, on_gpu = build(name, batch)
    module.half()
    on_host = {key: x.cpu() for key, x in on_gpu.items()}

    def forward() -> list[Any]:
        output = module(**{key: x.half() if x.is_floating_point() else x for key, x in on_gpu.items()})
        return [x.float() for x in results_of(output)]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(
        torch.cuda.Stream()
    ):  # Libraries set themselves up in a first call, which no graph can hold.
        expected = forward()
    with torch.cuda.graph(graph):
        results = forward()

    def run() -> list[Any]:
        for key, x in on_host.items():
            on_gpu[key].copy_(x)
        graph.replay()
        return [x.cpu() for x in results]

    def remark() -> str:
        torch.testing.assert_close(run(), [x.cpu() for x in expected], rtol=0.05, atol=0.05)
        on_device = median_milliseconds(lambda: (graph.replay(), torch.cuda.synchronize()), options.seconds / 2)
        return f"{on_device:.2f} ms without copies, torch {torch.__version__}, {torch.cuda.get_device_name()}"

    return run, remark


BATCHES = {"vit-base": 32, "bert-base": 32, "whisper-small": 1, "sd-unet": 2, "sd-vae": 1}

if __name__ == "__main__":
    sys.exit(main(__doc__, {name: Row(batch, with_cuda_graph) for name, batch in BATCHES.items()}))
