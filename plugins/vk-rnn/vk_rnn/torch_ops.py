"""A stack of recurrent layers as a product and one op for each. This imports torch, so it loads only while tracing."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("vk_rnn::recurrence", mutates_args=())
def recurrence(
    cell: str,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer in one or two directions, of which the second runs backwards. It runs in PyTorch if disabled.

    `gates` is the input's share of every gate, [steps, batch, directions * rows]. The share of `hidden` [directions,
    batch, width] comes from `weight` [directions, width, rows] and `bias` [directions, rows]. An LSTM also has `memory`
    [directions, batch, units], and may have a `projection` [directions, units, width].

    Returns every step's hidden state as [steps, batch, directions * width], the last one, and the last memory. That is
    empty for the other cells.
    """
    directions = len(weight)
    given = [x.flip(0) if at else x for at, x in enumerate(gates.chunk(directions, 2))]
    results = []
    for step in torch.stack(given, 1):
        own = hidden @ weight if bias is None else torch.baddbmm(bias[:, None], hidden, weight)
        if memory is not None:
            admit, keep, new, show = (step + own).chunk(4, 2)
            memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
            hidden = show.sigmoid() * memory.tanh()
            hidden = hidden if projection is None else hidden @ projection
        elif cell == "gru":
            reset, keep, _ = (step + own).sigmoid().chunk(3, 2)
            new = (step.chunk(3, 2)[2] + reset * own.chunk(3, 2)[2]).tanh()
            hidden = new + keep * (hidden - new)
        else:
            hidden = (step + own).tanh() if cell == "rnn_tanh" else (step + own).relu()
        results.append(hidden)
    every = torch.cat([x.flip(0) if at else x for at, x in enumerate(torch.stack(results, 1))], 2)
    return every, hidden.contiguous(), hidden.new_empty(0) if memory is None else memory.contiguous()


@recurrence.register_fake
def _(cell: str, gates: Tensor, weight: Tensor, bias: Any, projection: Any, hidden: Tensor, memory: Any) -> Any:
    shapes = (
        (*gates.shape[:2], hidden.shape[0] * hidden.shape[2]),
        hidden.shape,
        (0,) if memory is None else memory.shape,
    )
    return tuple(map(gates.new_empty, shapes))


def layers(
    cell: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    """Takes the arguments of `aten.lstm.input` and its kin. Dropout and other dtypes are left to PyTorch."""
    dtypes = {x.dtype for x in (input, *params, *(hx if cell == "lstm" else [hx]))}
    is_plain = len(dtypes) == 1 and input.dtype != torch.float64 and not torch.is_autocast_enabled("cpu")
    if not is_plain or not input.is_floating_point() or (train and dropout and num_layers > 1):
        return NotImplemented
    directions, x = 1 + bidirectional, input.transpose(0, 1) if batch_first else input
    count = len(params) // (num_layers * directions)  # of the parameters of one layer in one direction
    first_hidden, first_memory = hx if cell == "lstm" else (hx, None)
    states = []
    for layer in range(num_layers):
        own = slice(layer * directions, (layer + 1) * directions)
        from_input, from_hidden, *rest = (params[at::count][own] for at in range(count))
        input_bias, hidden_bias = (torch.cat(rest[0]), torch.stack(rest[1])) if has_biases else (None, None)
        projection = torch.stack([weight.t() for weight in rest[-1]]) if len(rest) % 2 else None
        gates = F.linear(x, torch.cat(from_input), input_bias)
        weight = torch.stack([weight.t() for weight in from_hidden])
        memory = None if first_memory is None else first_memory[own]
        x, *state = recurrence(cell, gates, weight, hidden_bias, projection, first_hidden[own], memory)
        states.append(state if cell == "lstm" else state[:1])
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states, strict=True))
