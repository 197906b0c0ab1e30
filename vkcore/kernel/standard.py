"""The core's own kernels, which every op may use: copies and elementwise formulas."""

from __future__ import annotations

from collections.abc import Sequence

from vkcore.kernel import abi, formula
from vkcore.kernel.dispatch import Part, walk
from vkcore.kernel.dispatcher import Dispatcher
from vkcore.kernel.shader import LIBRARY, Shader
from vkcore.kernel.tensor import Tensor
from vkcore.program.dtypes import FLOATS

COPY, COPY_BYTES, ELEMENTWISE = (Shader(LIBRARY, name) for name in ("copy", "copy_bytes", "elementwise"))


def _in_units(x: Tensor, unit: int) -> Tensor:
    """The shape and strides of `x` if each `unit` elements along its last axis were one."""
    return x.strided((*x.shape[:-1], x.shape[-1] // unit), (*(stride // unit for stride in x.strides[:-1]), 1))


class StandardKernels(Dispatcher):
    def copy(self, source: Tensor, target: Tensor, *, guarded: bool = False) -> Tensor:
        """Copy into `target`, broadcasting and converting as PyTorch does, and return it."""
        order = target.order
        x, y = source.broadcast_to(target.shape).permute(order), target.permute(order)
        if x.dtype == y.dtype and x.is_dense and y.is_dense and x.extent[0] % 16 == y.extent[0] % 16 == 0:
            size = y.numel * y.itemsize
            shader, threads, part = COPY_BYTES, -(-size // 16), Part(params={"size": size})
        else:
            unit = 16 // y.itemsize
            is_wide = x.dtype == y.dtype and y.rank > 0 and y.shape[-1] % unit == 0 and y.dtype in FLOATS
            is_wide = is_wide and x.is_aligned(unit) and y.is_aligned(unit)
            walked = [_in_units(tensor, unit) for tensor in (x, y)] if is_wide else [x, y]
            shader, threads, part = COPY, walked[1].numel, walk(walked)
            part.params["count"], part.constants["WIDE"] = threads, is_wide
        part.constants["GUARDED"] = guarded
        self.dispatch(shader, threads=threads, reads={"x": x}, writes={"y": y}, parts=[part], guarded=guarded)
        return target

    def dense(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """`tensor` in row-major order on a 16-byte boundary, as `dtype`. Copies only if it must."""
        dtype = dtype or tensor.dtype
        if tensor.dtype == dtype and tensor.is_dense and tensor.extent[0] % 16 == 0:
            return tensor
        target = self.empty(tensor.shape, dtype)
        target.storage.copies_weight = tensor.storage.holds_weight
        return self.copy(tensor, target)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A view of `tensor` with this shape, or of a copy if its strides allow no such view."""
        view = tensor.try_reshape(shape) or self.dense(tensor).try_reshape(shape)
        assert view is not None
        return view

    def _evaluate(self, steps: formula.Steps, inputs: Sequence[Tensor], target: Tensor) -> Tensor:
        order = target.order
        y, xs = target.permute(order), [x.broadcast_to(target.shape).permute(order) for x in inputs]
        self.dispatch(
            ELEMENTWISE,
            threads=y.numel,
            reads={f"x{i}": xs[i] if i < len(xs) else None for i in range(abi.MAX_INPUTS)},
            writes={"y": y},
            params={"count": y.numel},
            constants=formula.encode(steps, len(inputs)),
            parts=[walk([y, *xs])],
        )
        return target
