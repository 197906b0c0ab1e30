"""Keeps the experts of a float checkpoint out of host memory.

Transformers leaves most weights in the checkpoint's mapped files. Experts that are stored apart it copies into stacks,
which hold nearly all of such a model. Each stack is moved to a mapped temporary file as soon as it is made.
"""

from __future__ import annotations

import mmap
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

IN_MEMORY_BYTES = 1 << 30  # Stacks go to files once they exceed this in all.


@contextmanager
def stacks_in_files() -> Iterator[None]:
    """Applies to the parameters that are set within the block. A stack for which the disk lacks room stays as it is."""
    seen = 0

    def move(module: Any, name: str, parameter: torch.nn.Parameter | None) -> None:
        nonlocal seen
        if parameter is None or parameter.ndim != 3 or parameter.is_meta or not hasattr(module, "is_transposed"):
            return
        seen += parameter.nbytes
        # The compiler needs room in the same folder for the weights that it packs.
        if seen > IN_MEMORY_BYTES and shutil.disk_usage(tempfile.gettempdir()).free > parameter.nbytes + seen // 2:
            with suppress(OSError):
                parameter.data = _mapped_copy(parameter.data)

    with torch.nn.modules.module.register_module_parameter_registration_hook(move):
        yield


def _mapped_copy(tensor: torch.Tensor) -> torch.Tensor:
    with tempfile.TemporaryFile() as file:
        file.write(tensor.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(mapping, dtype=tensor.dtype).view(tensor.shape)
