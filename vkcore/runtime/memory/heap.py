"""The memory behind DeviceTensors. Each device has one heap, which all its models share."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from vkcore.errors import VkcoreError
from vkcore.kernel.tensor import MAX_ELEMENTS
from vkcore.program.arrays import byte_chunks
from vkcore.program.dtypes import NAMES
from vkcore.runtime.memory.blocks import GUARD_BYTES, Place
from vkcore.runtime.memory.device_tensor import DeviceTensor
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import Home
from vkcore.runtime.vulkan.memory import aligned
from vkcore.runtime.vulkan.physical import refuse_after_fork
from vkcore.runtime.vulkan.pool import Pool, Range
from vkcore.runtime.vulkan.transfer import Transfer

_BLOCK_BYTES = 8 << 20
_STAGING_BYTES = 4 << 20
_heaps: dict[Device, _Heap] = {}


class _Heap:
    def __init__(self, device: Device) -> None:
        self._pool, self._pid = Pool(device, _BLOCK_BYTES, Home.DEVICE), os.getpid()
        self._lock = threading.Lock()
        self._dropped: deque[Range] = deque()
        self.idle_transfers: list[Transfer] = []

    def take(self, size: int) -> Range:
        with self._lock:
            self._take_back()
            return self._pool.take(size)

    def drop(self, taken: Range) -> None:
        """The garbage collector may call this while its own thread holds the lock, so it never waits for it."""
        self._dropped.append(taken)
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            try:
                self._take_back()
            finally:
                self._lock.release()

    def release_unused(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._take_back()
                self._pool.release_unused()
            finally:
                self._lock.release()

    def _take_back(self) -> None:
        while self._dropped:
            self._pool.give_back(self._dropped.popleft())


class Allocation:
    """The bytes of one tensor, with guard bytes around them. They go back to the heap when nothing holds this."""

    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        self._heap = _heaps.get(device) or _heaps.setdefault(device, _Heap(device))
        taken = self._heap.take(aligned(size) + 2 * GUARD_BYTES)
        weakref.finalize(self, self._heap.drop, taken).atexit = False
        self.place: Place = taken.buffer, taken.start + GUARD_BYTES
        self.address = taken.buffer.address + taken.start + GUARD_BYTES

    def read_into(self, content: np.ndarray) -> None:
        with self.transfer() as transfer:
            transfer.download([(*self.place, content)])

    @contextmanager
    def transfer(self) -> Iterator[Transfer]:
        """A staging buffer for this thread alone. It is kept for the next use, unless this one fails."""
        refuse_after_fork()
        if self.device.is_lost:
            raise VkcoreError("The device was lost, and this tensor with it. Load the model again.")
        try:
            transfer = self._heap.idle_transfers.pop()
        except IndexError:
            transfer = Transfer(self.device, _STAGING_BYTES)
        try:
            yield transfer
        except BaseException:
            transfer.close()
            raise
        self._heap.idle_transfers.append(transfer)


def upload(device: Device, array: np.ndarray) -> DeviceTensor:
    if array.size > MAX_ELEMENTS:
        raise VkcoreError(f"A tensor on the GPU holds at most {MAX_ELEMENTS:,} elements, not {array.size:,}. Split it.")
    memory = Allocation(device, array.nbytes)
    with memory.transfer() as transfer:
        transfer.upload(*memory.place, byte_chunks(array))
        transfer.flush()
    return DeviceTensor(memory, array.shape, NAMES[array.dtype])


def release_unused(device: Device) -> None:
    """Give the driver back the memory that the heap keeps for tensors to come."""
    if heap := _heaps.get(device):
        heap.release_unused()
