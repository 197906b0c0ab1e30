"""`istft` as an inverse FFT and one op. Importing this module imports torch, so it is loaded only while tracing.

PyTorch's own decomposition fails for an odd `n_fft`, sums by scattering, and does not check the window.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vk_complex.overlap_add import GAP, LEAST_WEIGHT


@torch.library.custom_op("vk_complex::overlap_add", mutates_args=())
def overlap_add(frames: Tensor, window: Tensor, hop: int, start: int, length: int) -> Tensor:
    """Sums windowed frames [batch, count, size] that lie `hop` apart, and divides by the sum of the squared windows.

    The result is [batch, length]: the samples from `start` on, and zeros past the last frame.
    """
    count, size = frames.shape[1:]

    def summed(x: Tensor) -> Tensor:
        whole = F.fold(x.mT, (1, size + hop * (count - 1)), (1, size), stride=(1, hop))
        return whole[:, 0, 0, start : start + length]

    weights = summed(window.square().expand(1, count, size))
    if (weights < LEAST_WEIGHT).any():
        raise RuntimeError(GAP)
    return F.pad(summed(frames * window) / weights, (0, length - weights.shape[1]))


overlap_add.register_fake(lambda frames, window, hop, start, length: frames.new_empty(frames.shape[0], length))


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """Leaves other dtypes to PyTorch, and also arguments that do not fit, for it to refuse."""
    if input.dtype != torch.complex64 or input.dim() not in (2, 3):
        return NotImplemented
    hop, width = n_fft // 4 if hop_length is None else hop_length, n_fft if win_length is None else win_length
    bins, count = input.shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    if (
        bins != (n_fft // 2 + 1 if onesided else n_fft)
        or not 0 < hop <= width <= n_fft
        or (onesided and return_complex)
    ):
        return NotImplemented
    window = torch.ones(width, dtype=torch.float32, device=input.device) if window is None else window
    if window.dtype != torch.float32 or window.shape != (width,):
        return NotImplemented
    window = F.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2)) if width < n_fft else window
    spectra, norm = (input if input.dim() == 3 else input[None]).mT, "ortho" if normalized else None
    start = n_fft // 2 if center else 0
    length = n_fft + hop * (count - 1) - 2 * start if length is None else length
    if return_complex:
        frames = torch.fft.ifft(spectra, norm=norm)
        signal = torch.complex(*(overlap_add(part, window, hop, start, length) for part in (frames.real, frames.imag)))
    else:
        signal = overlap_add(torch.fft.irfft(spectra, n_fft, norm=norm), window, hop, start, length)
    return signal if input.dim() == 3 else signal[0]
