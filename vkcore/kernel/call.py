"""The object through which an op implementation describes its work."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from vkcore.kernel import formula
from vkcore.kernel.dispatch import Part
from vkcore.kernel.epilogue import epilogue_part
from vkcore.kernel.norms import NormKernels
from vkcore.kernel.tensor import Tensor
from vkcore.program.graph import Epilogue, Norm


@dataclass(eq=False, kw_only=True)
class Call(NormKernels):
    """One node at one set of shapes: its results, and what was fused into it.

    Tensor arguments may have any strides, so ask for `dense` where that matters.
    """

    half: bool  # True if the program was compiled with precision="fp16"
    shapes: Sequence[tuple[int, ...]]  # of the results, from the resize function
    dtypes: Sequence[str]
    used: Sequence[bool]  # whether anything reads each result
    norm: Norm | None
    epilogue: Epilogue | None
    exceeds_half: bool = False  # True under precision="fp16" if an activation may be too large for float16
    _from_constants: Collection[int]  # the positions of the arguments that are computed from a constant alone
    _may_overwrite: Callable[[Tensor], bool]
    _outputs: dict[int, Tensor] = field(default_factory=dict)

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

    def may_halve(self, tensor: Tensor, position: int) -> bool:
        """Whether a kernel may compute with `tensor`, which holds argument `position`, rounded to float16.

        Under precision="fp16" activations may be rounded, unless `exceeds_half` is set. A constant left as float32 may
        be too large as well.
        """
        if tensor.dtype != "float32" or not self.half or tensor.storage.holds_weight:
            return tensor.dtype == "float16"
        return position not in self._from_constants and not self.exceeds_half

    def elementwise(self, steps: formula.Steps, inputs: Sequence[Tensor], target: Tensor | None = None) -> Tensor:
        """Evaluate a formula over broadcast inputs. The default target is the output, laid out like the inputs."""
        if target is None:
            whole = (x for x in inputs if x.shape == self.shapes[0] and 0 not in x.strides)
            target = self.output(order=next((x.order for x in whole), None))
        return self._evaluate(steps, inputs, target)

    def store_with_epilogue(self, order: Sequence[int] | None = None) -> Part:
        """For epilogue.glsl: the first result as a matrix, and `call.epilogue` if there is one.

        The result's axes lie in memory in `order`. The last of them is the matrix's columns.
        """
        return epilogue_part(self, self.output(order=order), order, self.epilogue)

    def store_in(self, y: Tensor) -> Part:
        """For epilogue.glsl: a dense matrix of intermediate results, which are stored as they are."""
        return epilogue_part(self, y, None, None)

    def product_input(self, x: Tensor, on_matrix_units: bool) -> Part:
        """For a tiled product: its dense operand `x`, after `call.norm`.

        For matrix units it is halves, whose rows are scaled as half_rows.glsl expects if `exceeds_half` is set.
        """
        if on_matrix_units and self.exceeds_half:
            return Part(reads={"x": self.scaled_halves(x, self.norm)}, constants={"SCALED_ROWS": True})
        dtype = "float16" if on_matrix_units else "float32" if self.norm else x.dtype
        return Part(reads={"x": self.normalized(x, self.norm, dtype)})
