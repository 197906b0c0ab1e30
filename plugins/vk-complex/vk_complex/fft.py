"""The op vk.fft: a discrete Fourier transform of any length along one axis, on real and imaginary parts.

`imag` is None for a real signal. With `size`, the input is the first half of the spectrum of a real signal of that
length. With `onesided`, only the first half of the result is kept. `normalization` is PyTorch's: the result is
divided by 1, by the root of the length, or by the length.
"""

import math
from typing import NamedTuple

from vkcore.plugin import Call, Part, Shader, Tensor, tuning, walk

FFT = "vk.fft"
_PASS, _CHIRP = Shader(__file__, "fft"), Shader(__file__, "chirp")
_SPREAD, _MULTIPLY, _FINISH = range(3)  # the stages of chirp.comp


class _Signal(NamedTuple):
    """Rows of `size` numbers along the last axis. If `is_half`, the tensors hold only up to the middle of each."""

    real: Tensor
    imag: Tensor | None
    size: int
    is_half: bool = False

    @staticmethod
    def of_pairs(pairs: Tensor) -> "_Signal":
        real, imag = (pairs.strided(pairs.shape[:-1], pairs.strides[:-1], at) for at in (0, 1))
        return _Signal(real, imag, real.shape[-1])

    @property
    def rows(self) -> int:
        return math.prod(self.real.shape[:-1])

    def part(self) -> Part:
        """The arguments of signal.glsl."""
        tensors = self.real, self.imag or self.real
        part = walk([x.narrow(-1, 0, 1) for x in tensors])
        part.reads |= {"real": self.real, "imag": self.imag}
        part.params |= {"size": self.size, "real_step": tensors[0].strides[-1], "imag_step": tensors[1].strides[-1]}
        part.constants["IS_HALF"] = self.is_half
        return part


def resize(
    real: Tensor, imag: Tensor | None, axis: int, size: int | None, onesided: bool, forward: bool, normalization: int
) -> list[tuple[int, ...]]:
    if not -real.rank <= axis < real.rank or (imag and imag.shape != real.shape) or normalization not in range(3):
        raise ValueError(f"no transform along axis {axis} of {list(real.shape)} has these arguments")
    shape = list(real.shape)
    length = shape[axis] if size is None else size
    if length < 1 or shape[axis] <= length // 2:
        raise ValueError(f"{shape[axis]} numbers give no transform of length {length}")
    shape[axis] = length // 2 + 1 if onesided else length
    return [tuple(shape)] * 2


def build(
    call: Call,
    real: Tensor,
    imag: Tensor | None,
    axis: int,
    size: int | None,
    onesided: bool,
    forward: bool,
    normalization: int,
) -> list[Tensor]:
    if set(call.dtypes) != {"float32"}:
        raise ValueError("its results must be float32")
    axis %= real.rank
    order = [*(other for other in range(real.rank) if other != axis), axis]
    signal = _Signal(real.permute(order), imag and imag.permute(order), size or real.shape[axis], size is not None)
    pairs = call.empty([*(call.shapes[0][at] for at in order), 2], "float32")
    transform = _stockham if _factors(signal.size) is not None else _bluestein
    transform(call, signal, pairs, -1.0 if forward else 1.0, signal.size ** (-normalization / 2))
    back = [order.index(at) for at in range(real.rank)]
    return [part.permute(back) for part in _Signal.of_pairs(pairs)[:2] if isinstance(part, Tensor)]


def _factors(size: int) -> list[int] | None:
    """The radices whose product is `size`, or None if it has a prime factor that is too large to be one."""
    factors = []
    for radix in (4, *range(2, tuning.FFT_LARGEST_RADIX + 1)):
        while size % radix == 0:
            factors.append(radix)
            size //= radix
    return factors if size == 1 else None


def _passes(size: int) -> list[list[int]]:
    """The radices in as few groups as fit in shared memory, with products that are about equal."""
    factors = sorted(_factors(size) or (), reverse=True)
    groups: list[list[int]] = []
    while not groups or max(map(math.prod, groups)) > tuning.FFT_POINTS:
        groups = [[] for _ in range(len(groups) + 1)]
        for radix in factors:
            min(groups, key=math.prod).append(radix)
    return groups


def _stockham(call: Call, signal: _Signal, result: Tensor, sign: float, scale: float) -> None:
    """Writes the start of each row's transform into `result`, which is dense [..., kept, 2]."""
    passes, done, rows, size = _passes(signal.size), 1, signal.rows, signal.size
    for radices in passes:
        points, is_last = math.prod(radices), radices is passes[-1]
        y = result if is_last else call.empty((rows, size, 2), "float32")
        count = rows * size // points
        call.dispatch(
            _PASS,
            groups=-(-count // (tuning.FFT_POINTS // points)),
            writes={"y": y},
            params={
                "radices": sum(radix << 8 * at for at, radix in enumerate(radices)),
                "points": points,
                "done": done,
                "count": count,
                "kept": y.shape[-2],
                "sign": sign,
                "scale": scale if is_last else 1.0,
            },
            constants={"CAPACITY": tuning.FFT_POINTS},
            parts=[signal.part()],
        )
        signal, done = _Signal.of_pairs(y), done * points


def _bluestein(call: Call, signal: _Signal, result: Tensor, sign: float, scale: float) -> None:
    """As `_stockham`, for any length: the transform is a convolution with a chirp, which is done at a power of two."""
    rows, period = signal.rows, signal.size
    padded = 1 << (2 * period - 2).bit_length()

    def chirp(stage: int, x: _Signal, y: Tensor) -> _Signal:
        params = {"count": y.numel // 2, "rows": rows, "width": y.shape[-2], "period": period}
        params_of_floats = {"sign": sign, "scale": scale / padded}
        call.dispatch(
            _CHIRP,
            threads=y.numel // 2,
            writes={"y": y},
            params=params | params_of_floats,
            constants={"STAGE": stage},
            parts=[x.part()],
        )
        return _Signal.of_pairs(y)

    def transformed(x: _Signal, direction: float) -> _Signal:
        y = call.empty((x.rows, padded, 2), "float32")
        _stockham(call, x, y, direction, 1.0)
        return _Signal.of_pairs(y)

    spread = chirp(_SPREAD, signal, call.empty((rows + 1, padded, 2), "float32"))
    product = chirp(_MULTIPLY, transformed(spread, -1.0), call.empty((rows, padded, 2), "float32"))
    chirp(_FINISH, transformed(product, 1.0), result)
