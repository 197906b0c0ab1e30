"""The ways in which models write a rotary embedding. The tables broadcast, so the axes may come in any order."""

from typing import Any

Tensor = Any  # This module must load without torch, which is imported only when a pattern is traced.


def _cat(parts: list[Tensor]) -> Tensor:
    import torch

    return torch.cat(parts, -1)


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    import torch

    return torch.stack([first, second], -1).flatten(-2)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]


def _pairs(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-1], -1, 2)


def _turn(first: Tensor, second: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [first * cos - second * sin, first * sin + second * cos]


def rotate_half(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = _halves(x)
    return x * cos + _cat([-second, first]) * sin


def turned_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _cat(_turn(*_halves(x), cos, sin))


def rotate_every_two(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return x * cos + _interleave(-x[..., 1::2], x[..., ::2]) * sin


def rotate_unbound(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = _pairs(x).unbind(-1)
    return x * cos + _interleave(-second, first) * sin


def unbound_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = _pairs(x).unbind(-1)
    return _interleave(*_turn(first, second, cos, sin))


def indexed_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = _pairs(x)
    return _interleave(*_turn(pairs[..., 0], pairs[..., 1], cos, sin))


def strided_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _interleave(*_turn(x[..., ::2], x[..., 1::2], cos, sin))


def separate_pairs(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The pairs have an axis of their own, both before and after."""
    import torch

    return torch.stack(_turn(x[..., 0], x[..., 1], cos, sin), -1)


def complex_pairs(x: Tensor, turns: Tensor) -> Tensor:
    import torch

    return torch.view_as_real(torch.view_as_complex(_pairs(x)) * turns).flatten(-2)
