import pytest
import torch
from torch import fft
from torch.export import Dim
from vk_complex import fft as kernels
from vk_complex.overlap_add import OVERLAP_ADD

import vkcore
from vkcore.plugin import Tensor, tuning
from vkcore.testing import assert_matches_eager, module_of

TOLERANCE = 2e-6


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_float64(function):
    def reference(x):
        return [y.to(torch.complex64 if y.is_complex() else torch.float32) for y in function(x.to(wide[x.dtype]))]

    wide = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    return reference


def test_every_kind_of_length_through_one_program():
    def function(z):
        return [fft.fft(z), fft.ifft(z), fft.rfft(z.real), fft.irfft(z, z.shape[1])]

    # Small ones, each radix, the most for one pass, two passes, and primes that are too large to be a radix.
    sizes = [*range(4, 14), 61, 67, 400, 729, 1024, 1025, 2 * 61 * 61, 4096, 4099]
    first, *others = [(torch.randn(3, size, dtype=torch.complex64),) for size in (400, *sizes)]
    options = {"dynamic_shapes": ({1: Dim.AUTO},), "reference": in_float64(function), "tolerance": TOLERANCE}
    assert_matches_eager(function, first, more_args=others, **options)


@pytest.mark.parametrize("size", [3 * 2**19, 100_003])
def test_long_transforms_stay_accurate(size):
    function = lambda x: [fft.rfft(x)]  # noqa: E731
    assert_matches_eager(function, (torch.randn(size),), reference=in_float64(function), tolerance=TOLERANCE)


def test_passes_grow_as_the_logarithm_of_the_length():
    assert [len(kernels._passes(tuning.FFT_POINTS**power)) for power in (0, 1, 2, 3)] == [1, 1, 2, 3]


def test_axes_norms_padding_and_hermitian_forms():
    def function(z):
        x = z.imag
        return [
            *(transform(z, dim=0, norm=norm) for transform in (fft.fft, fft.ifft) for norm in ("ortho", "forward")),
            *(fft.fft(z, size, 1) for size in (1, 2, 3, 71)),
            *(fft.irfft(z, size, 1, "ortho") for size in (None, 1, 2, 5, 67, 134)),
            *(fft.fftn(z), fft.ifft2(z), fft.fftn(x, dim=(2, 0)), fft.fft(x), fft.ifft(x), fft.fftshift(z)),
            *(fft.rfftn(x, norm="ortho"), fft.rfft2(x, (4, 9)), fft.irfftn(z), fft.irfft2(z, (3, 7), (2, 0))),
            *(fft.hfft(z), fft.ihfft(x) + 0, fft.hfft2(z), fft.ihfftn(x) + 0, fft.fft(z[:1].expand(2, 6, 7))),
        ]

    z = torch.randn(5, 6, 7, dtype=torch.complex64)
    assert_matches_eager(function, (z,), reference=in_float64(function), tolerance=TOLERANCE)


def test_a_spectrum():
    assert_matches_eager(lambda x: fft.rfft(x).abs(), (torch.randn(3, 400),))


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 400, "hop_length": 160, "window": torch.hann_window(400)},
        {"n_fft": 67, "hop_length": 9, "win_length": 50, "window": torch.hamming_window(50), "normalized": True},
        {"n_fft": 16, "window": torch.ones(16), "center": False, "onesided": False},
    ],
)
def test_short_time_transforms_of_any_duration(options):
    def function(x):
        spectrum = torch.stft(x, **options, return_complex=True)
        return spectrum, torch.istft(spectrum * spectrum.abs().sqrt(), **options)

    more = [(torch.randn(2, 2345),)]
    program = assert_matches_eager(function, (torch.randn(2, 1600),), more_args=more, dynamic_shapes=({1: Dim.AUTO},))
    assert program.report.partitions == 1


@pytest.mark.filterwarnings("ignore:.*(shorter than the length|window was not provided)")
def test_inverse_short_time_transforms_that_are_cut_padded_or_complex():
    def function(z, window):
        cut, padded = (torch.istft(z[:9], 16, 5, window=window, length=length) for length in (20, 70))
        return cut, padded, z.istft(16, return_complex=True), torch.istft(z[None], 16, 4, 16, window, False)

    args = torch.randn(16, 9, dtype=torch.complex64), torch.rand(16) + 0.5
    assert_matches_eager(function, args)
    exported = torch.export.export(module_of(lambda z, window: torch.istft(z, 16, window=window)), args)
    assert vkcore.compile(exported, fallback=False).report.ops[OVERLAP_ADD] == 1
    report = assert_matches_eager(function, args, disable=["vk-complex:overlap-add"], fallback=True).report
    assert OVERLAP_ADD in report.cpu_ops


def test_windows_that_leave_a_gap_are_refused():
    args = torch.randn(9, 5, dtype=torch.complex64), torch.hann_window(16)
    program = vkcore.compile(module_of(lambda z, window: torch.istft(z, 16, 16, window=window)), args, fallback=False)
    with vkcore.load(program) as model, pytest.raises(vkcore.VkcoreError, match="all the windows are zero"):
        model(*args)


def test_results_repeat_bit_for_bit():
    x = torch.randn(4, 3000)
    with vkcore.load(vkcore.compile(module_of(lambda x: fft.rfft(x)), (x,), fallback=False)) as model:
        assert torch.equal(model(x), model(x))


@pytest.mark.parametrize(
    "changes", [{"axis": 2}, {"size": 16}, {"size": 0}, {"normalization": 3}, {"imag": Tensor.allocate([8], "float32")}]
)
def test_arguments_that_do_not_fit_are_refused(changes):
    args = {"real": Tensor.allocate([3, 8], "float32"), "imag": None, "axis": 1, "size": 15, "normalization": 0}
    assert kernels.resize(**args, onesided=False, forward=False) == [(3, 15)] * 2
    with pytest.raises(ValueError):
        kernels.resize(**args | changes, onesided=False, forward=False)
