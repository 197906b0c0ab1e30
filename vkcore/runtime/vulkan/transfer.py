"""Moves bytes between the host and device-local memory, outside of a model's calls."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from vkcore.runtime.vulkan import vk
from vkcore.runtime.vulkan.commands import Commands, Fence
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.heaps import Home
from vkcore.runtime.vulkan.memory import Buffer, aligned
from vkcore.runtime.vulkan.vk import lib

_MAX_STAGING = 32 << 20


class Transfer:
    """Batches uploads through one staging buffer; they are done when `flush` returns."""

    def __init__(self, device: Device, expected_bytes: int) -> None:
        self._device = device
        self._fence = Fence(device)
        size = min(max(expected_bytes, 1 << 16), _MAX_STAGING, device.physical.max_allocation)
        try:
            self._staging = Buffer(device, size, Home.HOST)
        except BaseException:
            self._fence.close()
            raise
        self._commands: Commands | None = None
        self._submitted: Commands | None = None
        self._used = 0

    def upload(self, target: Buffer, offset: int, chunks: Iterable[np.ndarray]) -> None:
        for chunk in chunks:
            while len(chunk):
                if self._used == self._staging.size:
                    self.flush()
                size = min(len(chunk), self._staging.size - self._used)
                self.copy(self._staging, self._used, target, offset, size)
                self._staging.array[self._used : self._used + size] = chunk[:size]
                self._used, offset, chunk = aligned(self._used + size), offset + size, chunk[size:]

    def fill(self, target: Buffer, offset: int, size: int, word: int = 0) -> None:
        """Fills whole 4-byte words."""
        if size:
            lib.vkCmdFillBuffer(self._recording().handle, target.handle, offset, -(-size // 4) * 4, word)

    def download(self, spans: Iterable[tuple[Buffer, int, np.ndarray]]) -> None:
        """Fill each array of bytes from that offset of its buffer, in as few submits as the staging buffer allows."""
        self.flush()
        arriving: list[tuple[np.ndarray, int]] = []

        def receive() -> None:
            self.flush()
            while arriving:
                piece, start = arriving.pop()
                piece[:] = self._staging.array[start : start + len(piece)]

        for source, offset, target in spans:
            while len(target):
                if self._used == self._staging.size:
                    receive()
                size = min(len(target), self._staging.size - self._used)
                self.copy(source, offset, self._staging, self._used, size)
                arriving.append((target[:size], self._used))
                self._used, offset, target = aligned(self._used + size), offset + size, target[size:]
        receive()

    def flush(self) -> None:
        self._wait()
        if self._commands:
            self._submitted, self._commands, self._used = self._commands, None, 0
            self._submitted.end()
            self._fence.submit(self._submitted)
            self._wait()

    def abandon(self) -> None:
        """Drop what was not yet sent and wait for what was, so that its buffers can be freed."""
        unsent, self._commands, self._used = self._commands, None, 0
        for commands in (unsent, self._submitted):
            if commands:
                commands.close()

    def close(self) -> None:
        self.abandon()
        self._fence.close()
        self._staging.close()

    def _wait(self) -> None:
        self._fence.wait()
        if self._submitted:
            self._submitted.close()
            self._submitted = None

    def _recording(self) -> Commands:
        self._wait()
        self._commands = self._commands or Commands(self._device)
        return self._commands

    def copy(self, source: Buffer, start: int, target: Buffer, offset: int, size: int) -> None:
        region = vk.struct("VkBufferCopy", srcOffset=start, dstOffset=offset, size=size)
        lib.vkCmdCopyBuffer(self._recording().handle, source.handle, target.handle, 1, region)
