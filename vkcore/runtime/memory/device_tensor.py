"""Tensors that stay on the GPU between calls, and belong to the caller."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.program.arrays import to_torch
from vkcore.program.dtypes import NUMPY


class DeviceTensor:
    """A dense tensor on a device, from `Model.to_device` or `Model.on_device`.

    Any model on that device takes it as an argument. It outlives the model that made it, and is freed when dropped.
    """

    def __init__(self, memory: Any, shape: tuple[int, ...], dtype: str) -> None:
        # `memory` is an Allocation of heap.py, which imports this module and needs the Vulkan loader.
        # The memory is written only once. A model that writes to this tensor gives it other memory when it is done,
        # so a call that fails leaves the tensor as it was.
        self._memory, self._shape, self._dtype = memory, shape, dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        return NUMPY[self._dtype]

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        content = np.empty(math.prod(self._shape) * self.dtype.itemsize, np.uint8)
        self._memory.read_into(content)
        return content.view(self.dtype).reshape(self._shape)

    def torch(self) -> Any:
        """A copy on the host, as a torch tensor."""
        return to_torch(self.numpy())

    def __repr__(self) -> str:
        return f"DeviceTensor({self._dtype}{list(self._shape)} on {self._memory.device.physical.name})"

    def __reduce__(self) -> Any:
        raise VkcoreError("A DeviceTensor cannot be pickled or copied. Use its numpy() or torch().")
