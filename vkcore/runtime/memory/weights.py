"""The constants that kernels read, uploaded once. All methods of a model share them, and so can several models."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from vkcore.kernel.resize import blamed_on
from vkcore.kernel.tensor import Storage, Tensor
from vkcore.program.arrays import byte_chunks, digest_of, place_of
from vkcore.program.dtypes import ITEMSIZE, NAMES, NUMPY
from vkcore.program.graph import Value
from vkcore.runtime.memory.blocks import Blocks, Place
from vkcore.runtime.planning.partition import Kernel
from vkcore.runtime.progress import Progress
from vkcore.runtime.vulkan.device import Device
from vkcore.runtime.vulkan.memory import Buffer, require_room
from vkcore.runtime.vulkan.transfer import Transfer

_lock = threading.RLock()  # for `_offered`, and for each upload's `users`
_offered: dict[Any, tuple[Tensor, _Upload]] = {}  # the weights that other models may use, by their contents


class _Upload:
    """The weights that one model uploaded. They stay until the last model that uses any of them has closed."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.users = blocks, 1
        self.keys: list[Any] = []  # of its entries in `_offered`

    def release(self) -> None:
        with _lock:
            self.users -= 1
            if not self.users:
                for key in self.keys:
                    del _offered[key]
                self.blocks.close()


class Weights:
    def __init__(self, device: Device, guard: int) -> None:
        self._device, self._guard = device, guard
        self._uploads: list[_Upload] = []
        self.tensors: dict[tuple[Value, Any], Tensor] = {}  # by the constant, and the function that packed it
        self.places: dict[Storage, Place] = {}

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for upload in self._uploads for buffer in upload.blocks.buffers]

    def load(self, kernels: Iterable[Kernel], progress: Progress | None, is_shared: bool) -> None:
        """Upload each distinct constant that these kernels pack.

        With `is_shared`, those that another such model has on the device are used there. That costs a hash of each.
        """
        readers = {(kernel.node.args[at], pack): kernel for kernel in kernels for at, pack in kernel.impl.packs.items()}
        alike: dict[Any, list[tuple[Value, Any]]] = {}
        for value, pack in readers:
            content = (digest_of(value.data), value.data.dtype) if is_shared else place_of(value.data)
            alike.setdefault((self._device, self._guard, content, value.shape, value.dtype, pack), []).append(
                (value, pack)
            )
        found = self._borrow(alike) if is_shared else {}
        missing = {key: (*uses[0], readers[uses[0]]) for key, uses in alike.items() if key not in found}
        found |= self._upload(missing, progress)
        self.tensors = {use: found[key] for key, uses in alike.items() for use in uses}
        if is_shared:
            with _lock:
                own = self._uploads[-1]
                own.keys = [key for key in missing if key not in _offered]
                _offered.update({key: (found[key], own) for key in own.keys})

    def close(self) -> None:
        while self._uploads:
            self._uploads.pop().release()

    def _borrow(self, keys: Iterable[Any]) -> dict[Any, Tensor]:
        with _lock:
            found = {key: entry for key in keys if (entry := _offered.get(key))}
            for upload in dict.fromkeys(upload for _, upload in found.values()):
                upload.users += 1
                self._uploads.append(upload)
        self.places |= {tensor.storage: upload.blocks.places[tensor.storage] for tensor, upload in found.values()}
        return {key: tensor for key, (tensor, _) in found.items()}

    def _upload(self, constants: dict[Any, tuple[Any, Any, Kernel]], progress: Progress | None) -> dict[Any, Tensor]:
        sizes = [value.data.size * ITEMSIZE[value.dtype] for value, _, _ in constants.values()]
        total, done, tensors = sum(sizes), 0, {}
        require_room(self._device, total)
        self._uploads.append(_Upload(blocks := Blocks(self._device, self._guard, sizes)))
        with closing(Transfer(self._device, total)) as transfer:
            for (key, (value, pack, kernel)), size in zip(constants.items(), sizes, strict=True):
                with blamed_on(kernel.node, kernel.plugin):
                    packed = pack(value.data.astype(NUMPY[value.dtype], copy=False))
                    tensors[key] = Tensor.allocate(packed.shape, NAMES[packed.dtype], "weight")
                transfer.upload(*blocks.place(tensors[key]), byte_chunks(packed))
                done += size
                if progress and done < total:
                    progress(done, total)
            transfer.flush()
        if progress:
            progress(total, total)
        self.places |= blocks.places
        return tensors
