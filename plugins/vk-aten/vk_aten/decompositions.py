"""Ops written in terms of others. Importing this module imports torch, so it is loaded only while tracing.

Each function is named after its ATen op, and returns NotImplemented to leave a call as it is.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def addbmm(x: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(x, left.transpose(0, 1).flatten(1), right.flatten(0, 1), beta=beta, alpha=alpha)


def _is_all_true(x: Tensor) -> Tensor:
    return x.all()


def _is_any_true(x: Tensor) -> Tensor:
    return x.any()


def var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return torch.var(x, dim, correction=correction, keepdim=keepdim), torch.mean(x, dim, keepdim)


def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    return (x.clone(), torch.ones_like(x, dtype=torch.bool)) if train is False or p == 0 else NotImplemented


def searchsorted(rows: Tensor, x: Any, **options: Any) -> Tensor:
    return torch.searchsorted(rows, rows.new_full((), x, dtype=torch.result_type(rows, x)), **options)


def bucketize(x: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return torch.searchsorted(boundaries, x, **options)


def linalg_vector_norm(
    x: Tensor, ord: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> Any:
    """PyTorch's decomposition, given positive axes. In 2.11 it fails to drop a negative axis of size 1."""
    axes = dim and [axis % max(x.dim(), 1) for axis in dim]
    return torch._decomp.decomposition_table[torch.ops.aten.linalg_vector_norm.default](
        x, ord, axes, keepdim, **options
    )


def _distances(differences: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(differences, p, -1) if differences.shape[-1] else differences.sum(-1)


def _cdist_forward(one: Tensor, other: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return _distances(one.unsqueeze(-2) - other.unsqueeze(-3), p)


def _pdist_forward(x: Tensor, p: float = 2) -> Tensor:
    count = x.shape[0]
    rows, pairs = (torch.arange(end, device=x.device) for end in (count, count * (count - 1) // 2))
    starts = rows * count - rows * (rows + 1) // 2
    first = torch.searchsorted(starts, pairs, right=True) - 1
    return _distances(x[first] - x[pairs - starts[first] + first + 1], p)


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor | None, ...]:
    """Gives only the first result. The other three serve the backward pass."""
    count, rows = offsets.shape[0] - include_last_offset, _widened(weight.index_select(0, indices))
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    bags = torch.searchsorted(offsets, torch.arange(indices.shape[0], device=indices.device), right=True) - 1
    bags = torch.where(indices == padding_idx, count, bags)  # Padding goes to one extra bag, which is dropped.
    result = rows.new_zeros(count + 1, weight.shape[1])
    if mode == 2:
        result = result.scatter_reduce(0, bags.unsqueeze(1).expand_as(rows), rows, "amax", include_self=False)
    else:
        result = result.index_put((bags,), rows, accumulate=True)
    if mode == 1:
        sizes = bags.new_zeros(count + 1).index_put((bags,), bags.new_ones(()), accumulate=True)
        result = result / sizes.clamp(min=1).unsqueeze(1)
    return result[:count].to(weight.dtype), None, None, None


_embedding_bag_forward_only = _embedding_bag


def _ranked(x: Tensor, rank: Any, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """The element at `rank` in ascending order, and its index. `rank` is a number, or a tensor that keeps `dim`."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    picked = [
        part.gather(dim, rank) if isinstance(rank, Tensor) else part.narrow(dim, rank, 1)
        for part in torch.sort(x, dim=dim, stable=True)
    ]
    values, indices = (part if keepdim else part.squeeze(dim) for part in picked)
    return values, indices


def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _ranked(x, k - 1, dim, keepdim)


def _middle(x: Tensor, dim: int | None, keepdim: bool, skips_nan: bool) -> Any:
    if dim is None:
        return _middle(x.flatten(), 0, False, skips_nan)[0] if x.numel() else NotImplemented
    size, numbers = x.shape[dim] if x.dim() else 1, (x == x).sum(dim, keepdim=True)
    rank = (numbers - 1).clamp(min=0) // 2
    return _ranked(x, rank if skips_nan else torch.where(numbers < size, numbers, rank), dim, keepdim)


def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _middle(x, dim, keepdim, skips_nan=False)


def nanmedian(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _middle(x, dim, keepdim, skips_nan=True)


def mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the commonest elements, and the last place that holds it."""
    if not x.dim():
        return _ranked(x, 0, dim, keepdim)
    ordered = torch.sort(x, dim=dim, stable=True).values.movedim(dim, -1)
    places = torch.arange(x.shape[dim], device=x.device)
    run_starts = torch.where(ordered != ordered.roll(1, -1), places, 0).cummax(-1).values
    return _ranked(x, (places - run_starts).argmax(-1, keepdim=True).movedim(-1, dim), dim, keepdim)


def nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.dim() or not x.numel():
        return x.new_full((size, x.dim()), fill_value, dtype=torch.int64)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size, device=x.device), right=True)
    indices = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.dim())]
    return torch.where((places < x.numel()).unsqueeze(1), torch.stack(indices, 1), fill_value)


def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    shape: Sequence[int] = [-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]
    return x.scatter_reduce(dim, index.view(shape).expand_as(source), source, reduce, include_self=include_self)


def segment_reduce(
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: float | None = None,
) -> Any:
    if offsets is None and lengths is not None:
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
        if not unsafe:
            is_sound = (lengths >= 0).all() & (offsets[..., -1] == x.shape[axis]).all()
            torch._assert_async(is_sound, "segment_reduce needs lengths that are not negative and sum to the axis")
    if offsets is None or indices is not None or axis % x.dim() != offsets.dim() - 1:
        return NotImplemented
    axis, trailing = offsets.dim() - 1, (..., *[None] * (x.dim() - offsets.dim()))
    rows = torch.arange(x.shape[axis], device=x.device).expand(x.shape[: axis + 1])
    # Rows before the first segment, and after the last, go to two extra segments, which are dropped.
    segments = torch.searchsorted(offsets.long(), rows.contiguous(), right=True)[trailing].expand_as(x)
    kinds = {"max": ("amax", -math.inf), "min": ("amin", math.inf), "prod": ("prod", 1)}
    kind, neutral = kinds.get(reduce, kinds.get(reduce[1:], ("sum", 0)))
    shape, wide = [*x.shape[:axis], offsets.shape[-1] + 1, *x.shape[axis + 1 :]], _widened(x)
    result = wide.new_full(shape, neutral if initial is None else initial).scatter_reduce(axis, segments, wide, kind)
    result = result.narrow(axis, 1, offsets.shape[-1] - 1)
    if reduce == "mean":
        counts = offsets.diff()[trailing]
        result = result / (counts if initial is None else counts.clamp(min=1))
    return result.to(x.dtype).contiguous()


def special_spherical_bessel_j0(x: Tensor) -> Tensor:
    return torch.where(x == 0, 1.0, torch.where(x.isinf(), 0.0, x.sin() / x))


def polygamma(n: int, x: Tensor) -> Any:
    if n > 8:  # For a higher order, the factors leave float32's range long before their product does.
        return NotImplemented
    if n == 0:
        return x.digamma()
    result = torch.special.zeta(n + 1, x.float()) * float((-1) ** (n + 1) * math.factorial(n))
    return result.to(x.dtype) if x.is_floating_point() else result


def _trilinear(first: Tensor, second: Tensor, third: Tensor, *axes_and_unrolling: Any) -> Any:
    """Handles only the arguments that `bilinear` passes."""
    if [list(axes) for axes in axes_and_unrolling[:4]] != [[1, 3], [0], [1, 2], [2, 3]]:
        return NotImplemented
    return (torch.matmul(first, second) * third).sum(-1).t()


def histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    if min > max or x.dtype != torch.float32:
        return NotImplemented
    x = x.flatten()
    low: Any = min
    high: Any = max
    if min == max and x.numel():  # The range is then that of the data.
        torch._assert_async(x.isfinite().all(), "histc needs a range for data that is not finite")
        is_flat = (x.amin() == x.amax()).float()
        low, high = x.amin() - is_flat, x.amax() + is_flat
    places = ((x - low) * bins / (high - low)).clamp(0, bins - 1)
    places = torch.where((x >= low) & (x <= high), places, bins).long()
    return x.new_zeros(bins + 1).index_put((places,), x.new_ones(()), accumulate=True)[:bins]


def unbind_copy(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index).clone() for index in range(x.shape[dim])]


def fmax(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a >= b) | (b != b), a, b)


def fmin(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a <= b) | (b != b), a, b)


def lcm(a: Tensor, b: Tensor) -> Tensor:
    divisor = torch.gcd(a, b)
    return (a.div(torch.where(divisor == 0, 1, divisor), rounding_mode="trunc") * b).abs()


def _power_of_two(exponent: Tensor) -> Tensor:
    """Exact, for exponents from -126 to 127."""
    return ((exponent.int() + 127) << 23).view(torch.float32)


def ldexp(x: Tensor, exponent: Tensor) -> Any:
    if x.dtype != torch.float32 or exponent.dtype in (torch.float16, torch.bfloat16):
        return NotImplemented
    if exponent.is_floating_point():
        return x * exponent.exp2()
    exponent = exponent.long().clamp(-300, 300)  # In three steps, since the factor alone may leave float32's range.
    third = exponent.div(3, rounding_mode="trunc")
    return x * _power_of_two(third) * _power_of_two(third) * _power_of_two(exponent - 2 * third)


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    bits = x.float().view(torch.int32)
    is_denormal = bits & 0x7F800000 == 0
    # A denormal's bits, read as an integer, are its value times 2 ** 149.
    normal = torch.where(is_denormal, (bits & 0x7FFFFF).float().view(torch.int32), bits)
    field = normal >> 23 & 0xFF
    is_special = (field == 0) | (field == 0xFF)
    mantissa = (bits & -0x80000000 | normal & 0x7FFFFF | 0x3F000000).view(torch.float32).to(x.dtype)
    return torch.where(is_special, x, mantissa), torch.where(is_special, 0, field - 126 - 149 * is_denormal.int())


def nextafter(x: Tensor, target: Tensor) -> Any:
    if not x.dtype == target.dtype == torch.float32:
        return NotImplemented
    bits, target_bits = x.view(torch.int32), target.view(torch.int32)
    # These integers count the floats from zero, in both directions.
    rank, target_rank = (torch.where(item < 0, -(item & 0x7FFFFFFF), item) for item in (bits, target_bits))
    moved = torch.where(
        rank == 0, target_bits & -0x80000000 | 1, bits - 1 + 2 * ((rank < target_rank) == (rank > 0)).int()
    )
    moved = torch.where(rank == target_rank, target_bits, moved)
    return torch.where(x.isnan() | target.isnan(), 0x7FC00000, moved).view(torch.float32)


def round(x: Tensor, *, decimals: int) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    wide, scale = x.float(), 10.0 ** abs(decimals)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)
