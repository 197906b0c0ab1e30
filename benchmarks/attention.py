"""TFLOP/s of attention over 4,096 positions in float16, beside PyTorch on CUDA where there is one.

    python benchmarks/attention.py [--positions N]

The operands stay on the GPU, and the time is the median of whole calls, which include copies of the operands and the
result. The kernel is also timed alone. One head is checked against eager PyTorch. Set VKCORE_HIDE_FEATURES to `layout`
for the kernel that AMD's and Intel's matrix units get, or to `matrix` for the one without matrix units.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.testing import assert_same, module_of

HEADS = {40: 32, 64: 32, 80: 32, 128: 32, 256: 16}  # by head size


def seconds(call: Callable[[], object]) -> float:
    times, end = [], time.perf_counter() + 0.3
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(size: int, positions: int) -> str:
    operands = tuple(torch.randn(1, HEADS[size], positions, size).half() for _ in range(3))
    teraflop = 4 * HEADS[size] * positions**2 * size / 1e12
    module = module_of(lambda q, k, v: scaled_dot_product_attention(q, k, v))
    with vkcore.load(vkcore.compile(module, operands, precision="fp16", fallback=False), check=False) as model:
        on_device = [model.to_device(x) for x in operands]
        result = model.on_device(*on_device).torch()
        assert_same(result[:, -1:].float(), module(*(x[:, -1:].float() for x in operands)), 5e-3)
        row = f"| {size} | {teraflop / seconds(lambda: model.on_device(*on_device)):.0f} | "
        kernel = sum(item.microseconds for item in profile(model, on_device, {}) if item.shader.startswith("attend"))
        row += f"{1e6 * teraflop / kernel:.0f} | "
    if torch.cuda.is_available():
        on_cuda = [x.cuda() for x in operands]
        module(*on_cuda)
        row += f"{teraflop / seconds(lambda: (module(*on_cuda), torch.cuda.synchronize())):.0f}"
    return row + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--positions", type=int, default=4096)
    positions = parser.parse_args().positions
    print("| head size | vkcore | its kernel | PyTorch on CUDA |\n|---|---|---|---|")
    for size in HEADS:
        print(measure(size, positions), flush=True)


if __name__ == "__main__":
    main()
