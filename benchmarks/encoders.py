"""Latency of ResNet-50, ViT-B/16 and BERT-base at batch 1 in fp16, host to host, beside a peer for each.

    python benchmarks/encoders.py [--profile] [resnet-50] [vit-base] [bert-base]

The peers are the Vulkan path of the `ncnn` wheel for ResNet-50, and eager PyTorch on CUDA for the others. Weights are
random, so nothing is downloaded.
"""

import argparse
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from contest import Row, Run, main
from networks import build


def with_cuda(name: str, batch: int, options: argparse.Namespace) -> tuple[Run, Callable[[], str]]:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    module, inputs = build(name, batch)
    module.cuda().half()

    def run() -> list[Any]:
        with torch.inference_mode():
            on_gpu = {key: x.cuda().half() if x.is_floating_point() else x.cuda() for key, x in inputs.items()}
            return [tensor.cpu() for tensor in module(**on_gpu).values()]

    return run, lambda: f"torch {torch.__version__}, {torch.cuda.get_device_name()}"


def resnet_param() -> str:
    """ResNet-50 in ncnn's text format, with batch norm folded and each ReLU fused where ncnn can fuse it."""
    layers: list[str] = []
    every_blob: list[str] = []

    def add(kind: str, inputs: list[str], options: str = "", outputs: int = 1) -> list[str]:
        name = f"layer{len(layers)}"
        blobs = [f"{name}_{index}" for index in range(outputs)]
        layers.append(" ".join([kind, name, str(len(inputs)), str(outputs), *inputs, *blobs, options]))
        every_blob.extend(blobs)
        return blobs

    def convolve(x: list[str], inputs: int, outputs: int, kernel: int, stride: int, relu: bool) -> list[str]:
        options = f"0={outputs} 1={kernel} 3={stride} 4={kernel // 2} 5=1 6={outputs * inputs * kernel**2} 9={relu:d}"
        return add("Convolution", x, options)

    x, channels = add("Pooling", convolve(add("Input", []), 3, 64, 7, 2, True), "0=0 1=3 2=2 3=1 5=1"), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut, x = ([blob] for blob in add("Split", x, outputs=2))
            if block == 0:
                shortcut = convolve(shortcut, channels, 4 * width, 1, stride, False)
            x = convolve(convolve(x, channels, width, 1, 1, True), width, width, 3, stride, True)
            x = add("ReLU", add("BinaryOp", convolve(x, width, 4 * width, 1, 1, False) + shortcut, "0=0"))
            channels = 4 * width
    add("InnerProduct", add("Pooling", x, "0=1 4=1"), f"0=1000 1=1 2={1000 * channels}")
    return "\n".join(["7767517", f"{len(layers)} {len(every_blob)}", *layers, ""])


def with_ncnn(name: str, batch: int, options: argparse.Namespace) -> tuple[Run, Callable[[], str]]:
    import ncnn

    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn finds no Vulkan device")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = True
    text = resnet_param()
    if net.load_param_mem(text) or net.load_model(ncnn.DataReaderFromEmpty()):
        raise RuntimeError("ncnn did not load the network")
    image = np.random.default_rng(0).standard_normal((3, 224, 224), np.float32)
    (first,), (last,) = net.input_names(), net.output_names()

    def run() -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input(first, ncnn.Mat(image))
            status, logits = extractor.extract(last)
            if status or logits.w != 1000:
                raise RuntimeError(f"ncnn failed with status {status}")
            return np.array(logits)

    return run, lambda: f"ncnn {ncnn.__version__}, {ncnn.get_gpu_info().device_name()}"


ROWS = {"resnet-50": Row(1, with_ncnn), "vit-base": Row(1, with_cuda), "bert-base": Row(1, with_cuda)}

if __name__ == "__main__":
    sys.exit(main(__doc__, ROWS))
