"""The object through which an op implementation describes its work."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vkcore.kernel import formula, tuning
from vkcore.kernel.dispatch import TYPE_CODES, Dispatch, Part, walk
from vkcore.kernel.features import Features
from vkcore.kernel.shader import LIBRARY, Shader
from vkcore.kernel.tensor import Tensor
from vkcore.program.dtypes import FLOATS
from vkcore.program.graph import Epilogue, Node, Norm

COPY, COPY_BYTES, ELEMENTWISE, RMS_NORM = (
    Shader(LIBRARY, name) for name in ("copy", "copy_bytes", "elementwise", "rms_norm")
)
HEADER_PARAMS = ("vk_status", "vk_first_group", "vk_dispatch")
COUNTERS = 1 << 14
_FLOAT_LIMIT = 2.0**128 - 2.0**103  # from here on a double rounds to infinity


@dataclass(eq=False)
class Call:
    """One node at one set of shapes. Tensor arguments may have any strides: ask for `dense` where that matters."""

    features: Features
    half: bool  # the program was compiled with precision="fp16"
    shapes: Sequence[tuple[int, ...]] = ()  # of the results, from the resize function
    dtypes: Sequence[str] = ()
    used: Sequence[bool] = ()  # whether anything reads each result
    norm: Norm | None = None
    epilogue: Epilogue | None = None
    _node: Node | None = None
    _dispatches: list[Dispatch] = field(default_factory=list)
    _counters: Tensor | None = None
    _may_overwrite: Callable[[Tensor], bool] = lambda _: False
    _outputs: dict[int, Tensor] = field(default_factory=dict)

    def empty(self, shape: Sequence[int], dtype: str, order: Sequence[int] | None = None) -> Tensor:
        """An uninitialised tensor, with its axes in memory in `order`, outermost first."""
        if order is None:
            return Tensor.allocate(shape, dtype)
        stored = Tensor.allocate([shape[axis] for axis in order], dtype)
        return stored.permute([list(order).index(axis) for axis in range(len(shape))])

    def output(self, index: int = 0, order: Sequence[int] | None = None) -> Tensor:
        """The tensor for a result, allocated on first use."""
        if index not in self._outputs:
            self._outputs[index] = self.empty(self.shapes[index], self.dtypes[index], order)
        return self._outputs[index]

    def updated(self, tensor: Tensor, index: int = 0) -> Tensor:
        """A dense result that starts equal to `tensor`: `tensor` itself if nothing needs it later, else a copy."""
        same_type = tensor.dtype == self.dtypes[index] and tensor.shape == self.shapes[index]
        if same_type and tensor.is_dense and tensor.offset == 0 and self._may_overwrite(tensor):
            self._outputs[index] = tensor
            return tensor
        return self.copy(tensor, self.output(index))

    def counters(self, count: int) -> Tensor:
        """Zeroed int32 counters, at most 16,384, for `is_last_group`, which leaves them zero again."""
        assert self._counters is not None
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
    ) -> None:
        """Run `shader` on at least `threads` threads, or on exactly `groups` workgroups.

        Keys name the shader's push constants. A tensor in `reads` or `writes` (which may be read too) arrives as the
        address of its first element, and sets the constant `NAME_TYPE`; None arrives as 0 and type NONE. A list of
        tensors, or of integers in `params`, arrives as the address of a table. Each new set of `constants` costs a
        pipeline, so sizes that vary belong in `params`.

        `fault` is the error's text if the shader calls `raise_fault`; `{}` in it stands for the value raised.
        `guarded` promises that the shader writes nothing if `has_fault()`.
        """
        if groups is None:
            if threads is None:
                raise TypeError("dispatch needs threads= or groups=")
            groups = -(-threads // workgroup)
        whole = Part(dict(reads or {}), dict(writes or {}), dict(params or {}), dict(constants or {}))
        for part in parts:
            whole = Part(*(vars(part)[name] | given for name, given in vars(whole).items()))
        tensors = whole.reads | whole.writes
        values = {name: _fit_float(item) for name, item in whole.params.items()} | tensors
        interface = shader.interface
        if interface.params[:3] != HEADER_PARAMS:
            raise ValueError(f"the push constants of shader {shader.name} must start with VK_HEADER")
        if mismatch := values.keys() ^ set(interface.params[3:]) | whole.constants.keys() - interface.constants.keys():
            raise ValueError(f"shader {shader.name} and its dispatch disagree about {', '.join(sorted(mismatch))}")
        if not 0 < workgroup <= self.features.max_workgroup or not 0 <= groups * workgroup <= 2**32:
            raise ValueError(f"{groups} workgroups of {workgroup} threads are more than shader {shader.name} can run")
        known = {"SUBGROUP": self.features.subgroup_size}
        for name, tensor in tensors.items():
            if not isinstance(tensor, list | tuple):
                known[f"{name.upper()}_TYPE"] = -1 if tensor is None else TYPE_CODES[tensor.dtype]
        known |= whole.constants
        specialized = [
            (*interface.constants[name], _fit_float(known[name])) for name in known.keys() & interface.constants
        ]
        if groups:
            entries = ((0, "I", workgroup), *sorted(specialized))
            _check_numbers(shader, values, entries)
            reading, writing = _flatten(whole.reads.values()), _flatten(whole.writes.values())
            self._dispatches.append(
                Dispatch(shader, groups, entries, values, reading, writing, self._node, fault, guarded)
            )

    def copy(self, source: Tensor, target: Tensor, *, guarded: bool = False) -> Tensor:
        """Copy into `target`, broadcasting and converting as PyTorch does, and return it."""
        order = target.order
        x, y = source.broadcast_to(target.shape).permute(order), target.permute(order)
        if x.dtype == y.dtype and x.is_dense and y.is_dense and x.extent[0] % 16 == y.extent[0] % 16 == 0:
            size = y.numel * y.itemsize
            shader, threads, part = COPY_BYTES, -(-size // 16), Part(params={"size": size})
        else:
            shader, threads, part = COPY, y.numel, walk([x, y])
            part.params["count"] = threads
        part.constants["GUARDED"] = guarded
        self.dispatch(shader, threads=threads, reads={"x": x}, writes={"y": y}, parts=[part], guarded=guarded)
        return target

    def dense(self, tensor: Tensor, dtype: str | None = None) -> Tensor:
        """`tensor` in row-major order on a 16-byte boundary, as `dtype`. Copies only if it must."""
        dtype = dtype or tensor.dtype
        if tensor.dtype == dtype and tensor.is_dense and tensor.extent[0] % 16 == 0:
            return tensor
        target = self.empty(tensor.shape, dtype)
        target.storage.copies_weight = _is_weight(tensor)
        return self.copy(tensor, target)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        view = tensor.try_reshape(shape) or self.dense(tensor).try_reshape(shape)
        assert view is not None
        return view

    def may_halve(self, tensor: Tensor, position: int) -> bool:
        """Whether a kernel may compute with `tensor`, which holds argument `position`, rounded to float16.

        Under precision="fp16" activations may be rounded. A constant left as float32 may be too large for that.
        """
        if tensor.dtype != "float32" or not self.half or _is_weight(tensor):
            return tensor.dtype == "float16"
        assert self._node is not None
        value = self._node.args[position]
        while value.producer and len(sources := [x for x in value.producer.inputs if not x.is_scalar]) == 1:
            value = sources[0]
        return not value.is_constant

    def elementwise(self, steps: formula.Steps, inputs: Sequence[Tensor], target: Tensor | None = None) -> Tensor:
        """Evaluate a formula over broadcast inputs. The default target is the output, laid out like the inputs."""
        if target is None:
            whole = (x for x in inputs if x.shape == self.shapes[0] and 0 not in x.strides)
            target = self.output(order=next((x.order for x in whole), None))
        order = target.order
        y, xs = target.permute(order), [x.broadcast_to(target.shape).permute(order) for x in inputs]
        self.dispatch(
            ELEMENTWISE,
            threads=y.numel,
            reads={f"x{i}": xs[i] if i < len(xs) else None for i in range(formula.MAX_INPUTS)},
            writes={"y": y},
            params={"count": y.numel},
            constants=formula.encode(steps, len(inputs)),
            parts=[walk([y, *xs])],
        )
        return target

    def normalized(self, x: Tensor, norm: Norm | None, dtype: str) -> Tensor:
        """Dense `x` as `dtype`, after `norm` if there is one: for kernels that do not apply `call.norm` themselves."""
        if norm is None:
            return self.dense(x, dtype)
        y, is_long = self.empty(x.shape, dtype), x.shape[-1] > tuning.LONGEST_UNCHECKED_ROW
        self.dispatch(
            RMS_NORM,
            groups=y.numel and math.prod(x.shape[:-1]),
            reads={"x": self.dense(x), "weight": norm.weight and self.dense(norm.weight.broadcast_to(x.shape[-1:]))},
            writes={"y": y},
            params={"width": x.shape[-1], "eps": float(norm.eps)},
            constants={"IS_LONG": is_long},
            fault="this driver cannot loop over a row of {} elements; upgrade it" if is_long else "",
        )
        return y

    def store_with_epilogue(self, order: Sequence[int] | None = None) -> Part:
        """For epilogue.glsl: the first result as a matrix, and `call.epilogue` if there is one.

        The result's axes lie in memory in `order`. The last of them is the matrix's columns.
        """
        y = self.output(order=order)
        axes = range(y.rank) if order is None else order
        stored = y.permute(axes)
        matrix = (math.prod(stored.shape[:-1]), stored.shape[-1] if stored.rank else 1)
        steps, operands, paired = self.epilogue or Epilogue(())
        if y.dtype not in FLOATS or len(operands) > formula.MAX_EPILOGUE_OPERANDS:
            raise ValueError("an epilogue needs a float result and at most three operands")
        part = Part(writes={"y": stored}, constants={"PAIRED": bool(paired), "WHOLE_QUADS": matrix[1] % 4 == 0})
        if self.epilogue:
            part.constants |= formula.encode(steps, 2 + len(operands))
        for index in range(formula.MAX_EPILOGUE_OPERANDS):
            part.reads[f"operand{index}"] = None
        for index, operand in enumerate(operands):
            spread = self.reshape(operand.broadcast_to(y.shape).permute(axes), matrix)
            varies = [size > 1 and stride > 0 for size, stride in zip(matrix, spread.strides, strict=True)]
            varies = [flag or size == 1 for flag, size in zip(varies, matrix, strict=True)]
            compact = [size if flag else 1 for flag, size in zip(varies, matrix, strict=True)]
            part.reads[f"operand{index}"] = self.dense(spread.strided(compact, spread.strides))
            part.constants[f"OPERAND{index}_AXES"] = 2 * varies[0] + varies[1]
        return part


def _is_weight(tensor: Tensor) -> bool:
    return tensor.storage.kind == "weight" or tensor.storage.copies_weight


def _check_numbers(shader: Shader, params: Mapping[str, Any], constants: Sequence[tuple[int, str, Any]]) -> None:
    """A file may hold any number, so each must prove to fit its place before the dispatch is recorded."""
    given = [params[name] for name in shader.interface.params[3:]]
    tables = [x for item in given if isinstance(item, list | tuple) for x in item if not isinstance(x, Tensor)]
    numbers = [0 if item is None or isinstance(item, Tensor | list | tuple) else item for item in given]
    try:
        shader.interface.layout.pack(0, 0, 0, *numbers)
        struct.pack("<" + "".join(kind for _, kind, _ in constants), *(value for _, _, value in constants))
        struct.pack("<" + "".join("i" if item < 0 else "I" for item in tables), *tables)
    except struct.error as error:
        raise ValueError(f"a number does not fit shader {shader.name}: {error}") from error


def _flatten(items: Iterable[Any]) -> list[Tensor]:
    return [x for item in items for x in (item if isinstance(item, list | tuple) else [item]) if x is not None]


def _fit_float(item: Any) -> Any:
    """Floats as float32 holds them: `struct` refuses to overflow to infinity."""
    if not isinstance(item, float):
        return item
    return math.copysign(math.inf, item) if abs(item) >= _FLOAT_LIMIT else struct.unpack("f", struct.pack("f", item))[0]
