"""Microseconds of vk-recurrent's kernels for one layer of some models, for a step, a batch of steps and a prompt.

    python benchmarks/recurrent.py [--rows N] [--batch N]

Each result is first checked against the op in PyTorch. It needs no model library.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vk_recurrent.torch_ops import causal_convolution, delta_rule, selective_scan

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.testing import assert_same

Case = tuple[Callable[..., Any], tuple[Any, ...]]  # an op, and its arguments up to the state


def convolution(batch: int, rows: int, channels: int) -> Case:
    x, weight, state = torch.randn(batch, rows, channels), torch.randn(channels, 4), torch.randn(batch, channels, 4)
    return causal_convolution, (x, weight, None, True, state)


def delta(batch: int, rows: int, heads: int) -> Case:
    q, k, v = (torch.randn(batch, rows, count, 128) for count in (16, 16, heads))
    gates = -torch.rand(batch, rows, heads), torch.rand(batch, rows, heads)
    return delta_rule, (q, k, v, *gates, True, torch.randn(batch, heads, 128, 128))


def scan(batch: int, rows: int, heads: int, head_size: int, size: int) -> Case:
    x, dt = torch.randn(batch, rows, heads * head_size), torch.rand(batch, rows, heads)
    a = -torch.rand(heads, size) if head_size == 1 else -torch.rand(heads)
    b, c = torch.randn(batch, rows, 1, size), torch.randn(batch, rows, 1, size)
    return selective_scan, (x, dt, a, b, c, torch.randn(heads), torch.randn(batch, heads * head_size, size))


CASES: dict[str, Callable[[int, int], Case]] = {
    "convolution, 6,144 channels": partial(convolution, channels=6144),
    "delta rule, 16 heads of 128 x 128": partial(delta, heads=16),
    "delta rule, 32 heads of 128 x 128": partial(delta, heads=32),
    "Mamba, 5,120 channels of 16": partial(scan, heads=5120, head_size=1, size=16),
    "Mamba-2, 64 heads of 64 x 128": partial(scan, heads=64, head_size=64, size=128),
}


class Layer(torch.nn.Module):
    def __init__(self, op: Callable[..., Any], state: torch.Tensor) -> None:
        super().__init__()
        self.op = op
        self.register_buffer("state", state)

    def forward(self, positions: torch.Tensor, *args: Any) -> torch.Tensor:
        y, state = self.op(*args, self.state, positions)
        self.state.copy_(state)
        return y


def measure(case: Case) -> float:
    op, (*args, state) = case
    layer, inputs = Layer(op, state), (1 + torch.arange(args[0].shape[1]).repeat(len(state), 1), *args)
    with vkcore.load(vkcore.compile(layer, inputs, fallback=False), check=False) as model:
        assert_same(model(*inputs), layer(*inputs))
        return sum(item.microseconds for item in profile(model, inputs, {}, 30) if item.op.startswith("vk_recurrent"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--batch", type=int, default=64)
    options = parser.parse_args()
    print(f"| layer | one step | a step of {options.batch} | {options.rows} tokens |\n|---|---|---|---|")
    for name, case in CASES.items():
        times = (measure(case(*sizes)) for sizes in ((1, 1), (options.batch, 1), (1, options.rows)))
        print(f"| {name} | {' | '.join(f'{time:.1f}' for time in times)} |", flush=True)


if __name__ == "__main__":
    main()
