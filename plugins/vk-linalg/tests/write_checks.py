"""Run this to write the plugin's cases for `vkcore check`."""

from pathlib import Path

import torch
from torch import linalg

from vkcore.testing import write_check

FOLDER = Path(__file__).parent.parent / "vk_linalg" / "checks"
PLUGINS = ["vk-aten", "vk-prepack", "vk-linalg", "vk-asserts"]


def factorizations(a, square):
    return linalg.inv(a), *linalg.qr(a), linalg.svdvals(a), linalg.cholesky(square)


torch.manual_seed(0)
a = (torch.randn(2, 9, 9) + 6 * torch.eye(9)).flip(1)  # With its rows reversed, LU must swap them.
write_check(FOLDER / "factorizations.npz", factorizations, (a, a @ a.mT), plugins=PLUGINS)
