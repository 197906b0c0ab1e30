"""Allocating tensors and dispatching shaders, which is all that the other parts of `Call` are built from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkcore.kernel.dispatch import Dispatch, Part, describe_dispatch
from vkcore.kernel.features import Features
from vkcore.kernel.shader import Shader
from vkcore.kernel.tensor import Tensor

COUNTERS = 1 << 14


@dataclass(eq=False)
class Dispatcher:
    """Collects dispatches. Nothing runs until the runtime has planned and recorded them."""

    features: Features
    _counters: Tensor
    _dispatches: list[Dispatch] = field(default_factory=list)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Tensor:
        """An uninitialised tensor, with its axes in memory in `order`, outermost first."""
        if order is None:
            return Tensor.allocate(shape, dtype)
        stored = Tensor.allocate([shape[axis] for axis in order], dtype)
        return stored.permute([list(order).index(axis) for axis in range(len(shape))])

    def counters(self, count: int) -> Tensor:
        """At most 16,384 int32 counters for `is_last_group`. They start at zero, and it leaves them at zero."""
        return self._counters.narrow(0, 0, count)

    def dispatch(
        self,
        shader: Shader,
        *,
        threads: int | None = None,
        groups: int | None = None,
        workgroup: int = 256,
        reads: Mapping[str, Any] | None = None,
        writes: Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        parts: Iterable[Part] = (),
        fault: str = "",
        guarded: bool = False,
        flops: float = 0,
    ) -> None:
        """Run `shader` on at least `threads` threads, or on exactly `groups` workgroups.

        Keys name the shader's push constants. A tensor in `reads` or `writes` (which may be read too) arrives as the
        address of its first element, and sets the constant `NAME_TYPE`; None arrives as 0 and type NONE. A list of
        tensors, or of integers in `params`, arrives as the address of a table.

        Each new set of `constants` costs a pipeline, so sizes that vary belong in `params`. A float that the shader
        declares with VK_NUMBER is given in `constants` too, but it travels through memory and costs no pipeline.

        `fault` is the error's text if the shader calls `raise_fault`; `{}` in it stands for the value raised.
        `guarded` promises that the shader writes nothing if `has_fault()`.

        `flops` estimates the arithmetic of the whole dispatch. Give it if a thread's work grows with the sizes, so that
        a long call is cut into submissions that no watchdog objects to. The part from `tile` has its own.
        """
        if groups is None:
            if threads is None:
                raise TypeError("dispatch needs threads= or groups=")
            groups = -(-threads // workgroup)
        if not 0 < workgroup <= self.features.max_workgroup or not 0 <= groups * workgroup <= 2**32:
            raise ValueError(f"{groups} workgroups of {workgroup} threads are more than shader {shader.name} can run")
        whole = Part(dict(reads or ()), dict(writes or ()), dict(params or ()), dict(constants or ()), flops)
        for part in parts:  # where two give the same name, the earlier wins
            whole.reads, whole.writes = part.reads | whole.reads, part.writes | whole.writes
            whole.params, whole.constants = part.params | whole.params, part.constants | whole.constants
            whole.flops += part.flops
        dispatch = describe_dispatch(shader, groups, workgroup, self.features.subgroup_size, whole, fault, guarded)
        if groups:
            self._dispatches.append(dispatch)
