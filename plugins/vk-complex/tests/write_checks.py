"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch

from vkcore.testing import periodic, write_check

FOLDER = Path(__file__).parent.parent / "vk_complex" / "checks"
PLUGINS = ["vk-aten", "vk-complex", "vk-asserts", "vk-prepack"]


def write(name, model, *args, **options):
    write_check(FOLDER / f"{name}.npz", model, args, plugins=PLUGINS, **options)


def transforms(*signals):
    return [torch.view_as_real(torch.fft.fft(torch.view_as_complex(x))) for x in signals]


def inverse(spectra, window):
    return torch.istft(torch.view_as_complex(spectra), 64, 16, window=window)


torch.manual_seed(0)
# These take one pass, two, and a chirp. The spectrum of periodic data is mostly zeros, which would test little.
write("fft", transforms, periodic(3, 200, 2), torch.randn(1280, 2), periodic(2, 127, 2))
write("overlap-add", inverse, periodic(33, 9, 2), torch.hann_window(64), feature="overlap-add")
