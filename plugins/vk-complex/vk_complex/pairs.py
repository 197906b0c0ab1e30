"""The host's views of a complex array as pairs of floats and back, through which inputs and results pass."""

import numpy as np

from vkcore.plugin import Node

AS_REAL, AS_COMPLEX = "aten.view_as_real.default", "aten.view_as_complex.default"


def accepts(node: Node) -> str | None:
    dtypes = {node.source.dtype, node.output.dtype}
    return None if dtypes == {"complex64", "float32"} else "of the complex types, only complex64 is supported"


def as_real(z: np.ndarray) -> np.ndarray:
    return z[..., None].view(np.float32)


def as_complex(pairs: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(pairs).view(np.complex64).squeeze(-1)
