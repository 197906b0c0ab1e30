"""Microseconds of vk-recurrent's kernels for one layer of some models, for one step and for a prompt.

    python benchmarks/recurrent.py [--rows N]

Each result is first checked against the op in PyTorch. It needs no model library.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from vk_recurrent.torch_ops import causal_convolution, delta_rule, selective_scan

import vkcore
from vkcore.runtime.profiling import profile
from vkcore.testing import assert_same

Case = tuple[Callable[..., Any], tuple[Any, ...]]  # an op, and its arguments up to the state


def convolution(rows: int, channels: int) -> Case:
    x, weight, state = torch.randn(1, rows, channels), torch.randn(channels, 4), torch.randn(1, channels, 4)
    return causal_convolution, (x, weight, None, True, state)


def delta(rows: int, heads: int) -> Case:
    q, k, v = (torch.randn(1, rows, count, 128) for count in (16, 16, heads))
    gates = -torch.rand(1, rows, heads), torch.rand(1, rows, heads)
    return delta_rule, (q, k, v, *gates, True, torch.randn(1, heads, 128, 128))


def scan(rows: int, heads: int, head_size: int, size: int) -> Case:
    x, dt = torch.randn(1, rows, heads * head_size), torch.rand(1, rows, heads)
    a = -torch.rand(heads, size) if head_size == 1 else -torch.rand(heads)
    b, c = torch.randn(1, rows, 1, size), torch.randn(1, rows, 1, size)
    return selective_scan, (x, dt, a, b, c, torch.randn(heads), torch.randn(1, heads * head_size, size))


CASES: dict[str, Callable[[int], Case]] = {
    "convolution, 6,144 channels": lambda rows: convolution(rows, 6144),
    "delta rule, 16 heads of 128 x 128": lambda rows: delta(rows, 16),
    "delta rule, 32 heads of 128 x 128": lambda rows: delta(rows, 32),
    "Mamba, 5,120 channels of 16": lambda rows: scan(rows, 5120, 1, 16),
    "Mamba-2, 64 heads of 64 x 128": lambda rows: scan(rows, 64, 64, 128),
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
    layer, inputs = Layer(op, state), (1 + torch.arange(args[0].shape[1])[None], *args)
    with vkcore.load(vkcore.compile(layer, inputs, fallback=False), check=False) as model:
        assert_same(model(*inputs), layer(*inputs))
        return sum(item.microseconds for item in profile(model, inputs, {}, 30) if item.op.startswith("vk_recurrent"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=512)
    rows = parser.parse_args().rows
    print(f"| layer | one step | {rows} tokens |\n|---|---|---|")
    for name, case in CASES.items():
        print(f"| {name} | {measure(case(1)):.1f} | {measure(case(rows)):.1f} |", flush=True)


if __name__ == "__main__":
    main()
