"""Random small graphs with dynamic shapes, against eager."""

import random

import pytest
import torch
import torch.nn.functional as F

from vkcore.testing import assert_matches_eager

SIZES = [(5, 7), (4, 4), (9, 40), (6, 13)]  # (batch, length); the first is the example

# Each takes two tensors and an axis of the first. These keep small whole numbers exact on any device.
EXACT = [
    lambda x, y, axis: x + y,
    lambda x, y, axis: x.sub(y, alpha=2),
    lambda x, y, axis: x.maximum(y),
    lambda x, y, axis: x + x.shape[axis],
    lambda x, y, axis: x.relu(),
    lambda x, y, axis: x.clamp(-2, 3),
    lambda x, y, axis: x.transpose(axis, -1),
    lambda x, y, axis: x.unsqueeze(axis),
    lambda x, y, axis: x.select(axis, -1),
    lambda x, y, axis: x.flatten(axis),
    lambda x, y, axis: x.flip(axis),
    lambda x, y, axis: x.roll(1, axis),
    lambda x, y, axis: x[..., 1:],
    lambda x, y, axis: x.expand(2, *x.shape),
    lambda x, y, axis: torch.cat([x, y], axis),
    lambda x, y, axis: F.pad(x, (2, 1), value=1),
    lambda x, y, axis: x.select_scatter(x.select(axis, 0) * 2, axis, -1),
    lambda x, y, axis: x.sum(axis, keepdim=True),
    lambda x, y, axis: x.amax(axis),
    lambda x, y, axis: x.cumsum(axis),
    lambda x, y, axis: x.sort(axis).values,
    lambda x, y, axis: x.tril(),
    lambda x, y, axis: x.float(),
    lambda x, y, axis: x + torch.arange(x.shape[-1]),
]
SMOOTH = [
    lambda x, y, axis: x.tanh(),
    lambda x, y, axis: F.gelu(x) + y,
    lambda x, y, axis: F.silu(x) * y,
    lambda x, y, axis: x / (y.abs() + 1),
    lambda x, y, axis: x.softmax(axis),
    lambda x, y, axis: x.mean(axis),
    lambda x, y, axis: x * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    lambda x, y, axis: F.layer_norm(x, x.shape[-1:], eps=1.0),
    lambda x, y, axis: x @ y.transpose(-1, -2) / 16,
]
# These would magnify a rounding error, so they are given only exact operands.
ABRUPT = [
    lambda x, y, axis: (x * y) % 7,
    lambda x, y, axis: x > y,
    lambda x, y, axis: torch.where(x == 1, x, y),
    lambda x, y, axis: x.long(),
    lambda x, y, axis: x.int() // 3,
    lambda x, y, axis: x.argmin(axis),
    lambda x, y, axis: x.any(axis, keepdim=True),
    lambda x, y, axis: x.gather(axis, x.long() % x.shape[axis]),
    lambda x, y, axis: x.scatter_add(axis, x.long() % x.shape[axis], x),
    lambda x, y, axis: x[y.flatten().long()[:3] % x.shape[0]],
]


def make_inputs(batch, length):
    shapes = [(batch, length, 8), (length, 8), (batch, 1, 8), (batch, length)]
    return [torch.randint(-3, 4, shape).to(torch.int64 if len(shape) < 3 else torch.float32) for shape in shapes]


def random_steps(rng, inputs, count):
    """Steps that eager accepts at every set of inputs."""
    pools, is_exact, steps = [list(tensors) for tensors in inputs], [True] * len(inputs[0]), []
    while len(steps) < count:
        first = rng.choice([len(is_exact) - 1, rng.randrange(len(is_exact))])
        second, axis = rng.randrange(len(is_exact)), rng.randrange(-3, 3)
        exact = is_exact[first] and is_exact[second]
        op = rng.choice(EXACT + SMOOTH + (ABRUPT if exact else []))
        try:
            results = [op(pool[first], pool[second], axis) for pool in pools]
        except (RuntimeError, IndexError, ValueError):
            continue
        if not (exact and op not in SMOOTH) and any(y.numel() and y.float().abs().max() < 1e-4 for y in results):
            continue  # nothing but rounding noise, as the mean of a layer norm is
        if all(0 < y.numel() < 50_000 and y.dim() <= 6 and y.float().abs().max() < 1000 for y in results):
            steps.append((op, first, second, axis))
            is_exact.append(exact and op not in SMOOTH)
            for pool, result in zip(pools, results, strict=True):
                pool.append(result)
    return steps


@pytest.mark.parametrize("seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 40))])
def test_a_random_graph_matches_eager(seed):
    rng = random.Random(seed)
    inputs = [make_inputs(*sizes) for sizes in SIZES]
    steps = random_steps(rng, inputs, 16)
    # Some values stay inside, so that fusion and the reuse of memory have work to do.
    read = {first for _, first, _, _ in steps}
    kept = [index for index in range(4, 4 + len(steps)) if index not in read or rng.random() < 0.2]

    def function(a, b, c, d):
        pool = [a, b, c, d]
        for op, first, second, axis in steps:
            pool.append(op(pool[first], pool[second], axis))
        return [pool[index] for index in kept]

    size = torch.export.Dim.DYNAMIC
    dynamic_shapes = ({0: size, 1: size}, {0: size}, {0: size}, {0: size, 1: size})
    assert_matches_eager(function, inputs[0], more_args=inputs[1:], dynamic_shapes=dynamic_shapes)
