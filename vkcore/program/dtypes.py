"""Element types, named as PyTorch names them."""

import numpy as np

FLOATS = frozenset({"float32", "float16", "bfloat16"})
INTEGERS = frozenset({"int64", "int32", "int16", "int8", "uint8"})
GPU_DTYPES = FLOATS | INTEGERS | {"bool"}

_NATIVE = (*GPU_DTYPES - {"bfloat16"}, "float64", "complex64", "complex128", "uint16", "uint32", "uint64")
_EXTENDED = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "float8_e4m3fnuz": 1, "float8_e5m2fnuz": 1}
ITEMSIZE = {name: np.dtype(name).itemsize for name in _NATIVE} | _EXTENDED


class _Dtypes(dict[str, np.dtype]):
    """ml_dtypes can take most of a second to import, so its types are added on first use."""

    def __missing__(self, name: str) -> np.dtype:
        if name not in _EXTENDED:
            raise KeyError(name)
        import ml_dtypes

        return self.setdefault(name, np.dtype(getattr(ml_dtypes, name)))

    def __contains__(self, name: object) -> bool:
        return name in ITEMSIZE


class _Names(dict[np.dtype, str]):
    def __missing__(self, dtype: np.dtype) -> str:
        if dtype.name not in _EXTENDED:
            raise KeyError(dtype)
        return self.setdefault(dtype, dtype.name)


NUMPY = _Dtypes({name: np.dtype(name) for name in _NATIVE})
NAMES = _Names({dtype: name for name, dtype in NUMPY.items()})
