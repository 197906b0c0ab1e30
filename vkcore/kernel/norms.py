"""The core's kernels that prepare rows for a product: the RMS norm, and scaling to fit halves."""

import math

from vkcore.kernel import tuning
from vkcore.kernel.epilogue import epilogue_part
from vkcore.kernel.shader import LIBRARY, Shader
from vkcore.kernel.standard import StandardKernels
from vkcore.kernel.tensor import Tensor
from vkcore.program.graph import Epilogue, Norm

RMS_NORM, SCALE_ROWS = (Shader(LIBRARY, name) for name in ("rms_norm", "scale_rows"))


class NormKernels(StandardKernels):
    def normalized(self, x: Tensor, norm: Norm | None, dtype: str, epilogue: Epilogue | None = None) -> Tensor:
        """Dense `x` as `dtype`, after `norm` if there is one: for kernels that do not apply `call.norm` themselves.

        An `epilogue` is applied to the result of the norm.
        """
        if norm is None:
            return self.dense(x, dtype)
        y, width = self.empty(x.shape, dtype), x.shape[-1]
        rows = self.reshape(x, (math.prod(x.shape[:-1]), width))
        rows = rows if rows.is_aligned(1 if width % 4 else 4) else self.dense(rows)
        tuned, is_long = self.features.tuning.rows, width > tuning.LONGEST_UNCHECKED_ROW
        workgroup = tuned.norm_workgroup(width, self.features.subgroup_size)
        # It is a power of two, so that a dynamic width needs few pipelines.
        held = min(1 << (max(width - 1, 0) // (4 * workgroup)).bit_length(), tuned.most_held_items // 4)
        self.dispatch(
            RMS_NORM,
            groups=y.numel and rows.shape[0],
            workgroup=workgroup,
            reads={"x": rows, "weight": norm.weight and self.dense(norm.weight.broadcast_to([width]))},
            params={"width": width, "row_step": rows.strides[0], "eps": float(norm.eps)},
            constants={"HELD": held, "IS_LONG": is_long},
            parts=[epilogue_part(self, y, None, epilogue)],
            fault="this driver cannot loop over a row of {} elements; upgrade it" if is_long else "",
        )
        return y

    def scaled_halves(self, x: Tensor, norm: Norm | None = None) -> Tensor:
        """`x`, after `norm` if there is one, as halves that cannot overflow: each row is divided by a power of two.

        Rows start on 16-byte boundaries. A shader undoes the division with `row_scale`, from matrix_units.glsl.
        """
        x, width = self.normalized(x, norm, "float32"), x.shape[-1]
        y = self.empty((*x.shape[:-1], -(-width // 8) * 8 + 8), "float16")
        sizes = {"width": width, "pitch": y.shape[-1]}
        self.dispatch(SCALE_ROWS, groups=math.prod(x.shape[:-1]), reads={"x": x}, writes={"y": y}, params=sizes)
        return y.narrow(x.rank - 1, 0, width)
