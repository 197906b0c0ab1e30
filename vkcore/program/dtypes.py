"""Element types, named as PyTorch names them."""

import ml_dtypes
import numpy as np

FLOATS = frozenset({"float32", "float16", "bfloat16"})
INTEGERS = frozenset({"int64", "int32", "int16", "int8", "uint8"})
GPU_DTYPES = FLOATS | INTEGERS | {"bool"}

_NATIVE = (*GPU_DTYPES - {"bfloat16"}, "float64", "complex64", "complex128", "uint16", "uint32", "uint64")
_EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
NUMPY: dict[str, np.dtype] = {name: np.dtype(name) for name in _NATIVE} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED
}
ITEMSIZE = {name: dtype.itemsize for name, dtype in NUMPY.items()}
NAMES = {dtype: name for name, dtype in NUMPY.items()}
