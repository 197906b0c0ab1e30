"""The ops in PyTorch. They are the reference for the shaders, and they run when the plugin is disabled.

Each takes a chunk of rows for each sequence of a batch, and returns a result for each row and the state after the last.
`positions` is [batch, rows], and gives each row's place in its sequence. A chunk that starts at position 0 ignores the
state that it is given. A chunk may be padded on the left with copies of its first token, at that token's position:
the copies get that token's result, and leave the state alone.

With `slots`, [batch, 2], the state's first axis is a pool. Each sequence reads the first of its two slots and writes
the second, and the whole pool is returned. A slot is clamped to the pool. No sequence may write one that another uses.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_NORM_EPS = 1e-6


@torch.library.custom_op("vk_recurrent::causal_convolution", mutates_args=())
def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolves each channel of x [batch, rows, channels] along the rows, with weight [channels, taps].

    The state is [batch, channels, taps], and holds the latest inputs with the newest last.
    """

    def advance(window: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        window = torch.cat([window[:, 1:], row[:, None]], 1)
        y = (window * weight).sum(1) + (0 if bias is None else bias)
        return F.silu(y) if silu else y, window

    return _scan(advance, state, positions, slots, x)


@torch.library.custom_op("vk_recurrent::delta_rule", mutates_args=())
def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    normalize: bool,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule, on a state of [batch, heads, key size, value size].

    `value` is [batch, rows, heads, value size]. Neighbouring heads may share a head of `query` and `key`, which are
    scaled to length 1 if `normalize` is set. `beta` has a number for each head, and `log_decay` has one for each head
    or for each element of its key.
    """

    def advance(memory: Tensor, v: Tensor, q: Tensor, k: Tensor, g: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        if normalize:
            q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPS).rsqrt() for x in (q, k))
        q, k = (x.repeat_interleave(len(v) // len(x), 0)[:, None] for x in (q, k))
        memory = memory * g.exp().view(len(v), -1, 1)
        memory = torch.baddbmm(memory, k.mT, rate[:, None, None] * (v[:, None] - k @ memory))
        return (q @ memory)[:, 0] * q.shape[-1] ** -0.5, memory

    return _scan(advance, state, positions, slots, value, query, key, log_decay, beta)


@torch.library.custom_op("vk_recurrent::selective_scan", mutates_args=())
def selective_scan(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The scan of Mamba and Mamba-2. Each channel has a vector h = exp(dt a) h + dt x b, and gives h . c + d x.

    x is [batch, rows, channels]. The state is [batch, channels, size], where the channels may take several axes.
    Neighbouring channels form a head, and share dt [batch, rows, heads], d [heads], and a [heads] or [heads, size].
    Neighbouring heads form a group, and share b and c [batch, rows, groups, size].
    """

    def advance(h: Tensor, row: Tensor, step: Tensor, into: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
        heads = len(step)
        row, step = row.view(heads, -1, 1), step.view(heads, 1, 1)
        into, out = (v.repeat_interleave(heads // len(v), 0)[:, None] for v in (into, out))
        new = h.reshape(heads, -1, h.shape[-1]) * (step * a.reshape(heads, 1, -1)).exp() + step * row * into
        return (new @ out.mT + d[:, None, None] * row).flatten(), new.view(h.shape)

    return _scan(advance, state, positions, slots, x, dt, b, c)


def _scan(
    advance: Callable[..., tuple[Tensor, Tensor]],
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
    *inputs: Tensor,
) -> tuple[Tensor, Tensor]:
    """Calls `advance` with a sequence's state and a row of each input. The result is like the first input."""
    results, states = inputs[0].new_empty(inputs[0].shape), state.clone(memory_format=torch.contiguous_format)
    for sequence, places in enumerate(positions.tolist()):
        padding = len(places) - 1 - min(max(places[-1] - places[0], 0), len(places) - 1)
        source, target = (sequence, sequence) if slots is None else slots[sequence].clamp(0, len(state) - 1).tolist()
        carried = state[source] if places[0] else torch.zeros_like(state[source])
        for row in range(padding, len(places)):
            results[sequence, row], carried = advance(carried, *(x[sequence, row].float().contiguous() for x in inputs))
        results[sequence, :padding], states[target] = results[sequence, padding], carried
    return results, states


def _like(result: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return result.new_empty(result.shape), state.new_empty(state.shape)


causal_convolution.register_fake(lambda x, weight, bias, silu, state, *_: _like(x, state))
delta_rule.register_fake(lambda q, k, v, log_decay, beta, normalize, state, *_: _like(v, state))
selective_scan.register_fake(lambda x, dt, a, b, c, d, state, *_: _like(x, state))
