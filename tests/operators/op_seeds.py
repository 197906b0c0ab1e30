"""At least one valid node for every GPU op of the shipped plugins. fuzz_ops.py mutates these seeds.

Within a seed, sizes that must agree are equal and all others differ, so that replacing one number everywhere gives
another sound node.
"""

from dataclasses import dataclass
from typing import Any

from vk_aten import elementwise
from vk_aten.table import full_names

from vkcore.plugin import Epilogue, Norm, WeightFormat
from vkcore.program import aten

F32, F16, I64, I32 = "float32", "float16", "int64", "int32"


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    dtype: str = F32
    source: str = "input"  # or "constant", "prepacked", "buffer"
    layout: str = "dense"  # or a view: "permuted", "shifted", "spaced", "broadcast"
    is_wild: bool = False  # it holds extreme values
    is_distinct: bool = False  # no integer comes twice, so no two threads write to one place


@dataclass(frozen=True)
class Given:
    """A Python scalar that is passed with the call."""

    number: Any


@dataclass(frozen=True)
class Case:
    op: str
    args: tuple[Any, ...]
    dtypes: tuple[str, ...]  # of the results
    norm: Any = None
    epilogue: Any = None
    precision: str = "fp32"


# Cases that run the same code are in one list, which is drawn no more often than a list of one case.
SEEDS: list[list[Case]] = []


def seed(names, *args, gives=(F32,), **fields):
    ops = [names] if names.startswith("vk") else full_names(names)
    SEEDS.append([Case(op, args, gives, **fields) for op in ops])


def real(*shape, **fields):
    return Operand(shape, **fields)


def half(*shape, **fields):
    return Operand(shape, F16, **fields)


def whole(*shape):
    return Operand(shape, I64)


def flags(*shape):
    return Operand(shape, "bool")


def _elementwise(op, dtype):
    parameters = aten.parameters(aten.lookup(op))
    shapes = iter([(3, 5), (5,), (3, 1)])
    args = [
        Operand(next(shapes), "bool" if parameter.name == "condition" else dtype)
        if "Tensor" in str(parameter.type)
        else parameter.default_value
        if "str" in str(parameter.type)
        else 2
        for parameter in parameters
    ]
    name = op.split(".")[1]
    is_test = name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "signbit") or name.startswith("logical")
    return Case(op, tuple(args), ("bool" if is_test else dtype,))


_ELEMENTWISE = [impl.op for impl in elementwise.OPS.impls]
_INTEGER_ONLY = [op for op in _ELEMENTWISE if any(word in op for word in ("bitwise", "shift", "gcd"))]
_ALSO_INTEGER = "add.Tensor sub.Scalar mul.Tensor fmod.Tensor remainder.Scalar pow.Tensor_Tensor clamp.Tensor lt.Tensor"
SEEDS.append([_elementwise(op, F32) for op in _ELEMENTWISE if op not in _INTEGER_ONLY])
SEEDS.append([_elementwise(op, I64) for op in (*_INTEGER_ONLY, *full_names(_ALSO_INTEGER))])
seed("div.Tensor_mode", whole(3, 5), Given(2), "floor", gives=(I64,))

X = real(3, 5, 8)
STEPS = (("mul", "", -1, -2), ("add", "float16", 0, 0.5), ("select", "", -3, 1, 0))
ADD = (("add", "", -1, -3),)
GATE = (("sigmoid", "", -1), ("mul", "", 0, -2), ("add", "", 1, -3))
seed("vk.elementwise", STEPS, (X, real(8), flags(5, 1)))
seed("vk.rms_norm", X, real(8), 1e-5)
seed("vk.rms_norm", X, None, 1e-5, epilogue=Epilogue(ADD, (X,)))
seed("vk.prepack", real(3, 5, source="constant"))
seed("vk.require", flags(1), "it holds", gives=())

seed("alias clone detach lift_fresh_copy", X)
seed("permute", X, (2, 0, 1))
seed("expand", real(3, 1, 8), (4, -1, 5, 8), False)
seed("slice.Tensor", X, 2, 1, 7, 4)
seed("select.int", X, 1, -2)
seed("unsqueeze", X, 1)
seed("squeeze.dims", real(3, 1, 8), (1, 2))
seed("diagonal", X, 1, 0, 2)
seed("unfold", X, 2, 4, 6)
seed("view", X, (5, -1, 8))
seed("split_with_sizes", X, (6, 2), -1, gives=(F32, F32))
seed("as_strided", X, (4, 6), (9, 2), 7)

seed("_to_copy", X, I32, False, gives=(I32,))
seed("view.dtype view_copy.dtype", X, "int16", gives=("int16",))
seed("copy", X, whole(5, 1), False)
seed("slice_scatter", X, real(3, 5, 2), -1, 1, 7, 4)
seed("select_scatter", X, real(3, 8), 1, -2)
seed("diagonal_scatter", X, real(8, 3), 2, 0, 1)
seed("as_strided_scatter", X, real(4, 6), (4, 6), (13, 2), 7)
seed("cat", (X, real(3, 4, 8), real(3, 7, 8)), 1)
seed("repeat", X, (4, 1, 2, 1))
seed("flip", X, (0, 2))
seed("constant_pad_nd", X, (2, -1, 0, 4), 0.5)
for _axes in (1, 2, 3):
    seed(f"reflection_pad{_axes}d replication_pad{_axes}d", real(4, *(5, 3, 8)[:_axes]), (2, 1) * _axes)

seed("full", (3, 5), Given(2), F32)
seed("full_like", X, 2.5, None)
seed("fill.Scalar", whole(3, 5), 2, gives=(I64,))
seed("scalar_tensor", 2.5, F32)
seed("empty.memory_format", (3, 5), F32)
seed("empty_permuted", (3, 5), (1, 0), F32)
seed("empty_strided", (3, 5), (5, 1), F32)
seed("arange.start_step", 2, 19, 3, I64, gives=(I64,))
seed("arange.start_step", 0.5, 9.0, 0.75, F32)

seed("embedding", real(7, 8), whole(3, 5), -1, False, False)
seed("index_select", X, 1, whole(4))
seed("gather", X, 1, whole(3, 4, 8), False)
seed("index.Tensor", X, (whole(4, 1), None, whole(6)))
seed("index.Tensor", real(3, 5, 8, 7), (whole(4), whole(4), whole(6, 1), whole(4)))
seed("masked_scatter", X, flags(5, 8), real(3, 5, 8))
seed("index_put", X, (None, whole(4)), real(3, 4, 8), True)
seed("index_put", X, (None, flags(5)), real(8), False)
seed("scatter.src scatter_add", X, 1, whole(3, 4, 8), real(3, 4, 8))
seed("scatter.reduce", X, 1, whole(3, 4, 8), real(3, 4, 8), "multiply")
seed("scatter_reduce.two", X, 1, whole(3, 4, 8), real(3, 4, 8), "mean", False)
seed("scatter.value", X, 1, whole(3, 4, 8), 2.5)
seed("scatter.value_reduce", X, 1, whole(3, 4, 8), Given(2), "add")
seed("vk.read_window", X, 1, Given(2), 3)
seed("vk.write_window", X, real(3, 8), 1, Given(2), None)

seed("sum.dim_IntList mean.dim", X, (0, 2), False, None)
seed("prod.dim_int", X, 1, True, None)
seed("prod mean", X, None)
seed("max min", X)
seed("amax amin", X, (1,), False)
seed("argmax argmin", X, 1, False, gives=(I64,))
seed("max.dim min.dim", X, 2, False, gives=(F32, I64))
seed("any", flags(3, 5), gives=("bool",))
seed("any.dim", X, 1, False, gives=("bool",))
seed("any.dims", X, (0, 1), False, gives=("bool",))
seed("var.correction", X, (2,), 1, False)
seed("cumsum cumprod", X, 1, None)
seed("logcumsumexp", X, 2)
seed("cummax cummin", X, 1, gives=(F32, I64))
seed("sort", X, 1, True, gives=(F32, I64))
seed("sort.stable", whole(3, 70), True, -1, False, gives=(I64, I64))
seed("topk", X, 4, 2, True, True, gives=(F32, I64))
seed("searchsorted.Tensor", real(3, 8), real(3, 5), False, True, None, whole(3, 8), gives=(I64,))

seed("_softmax _log_softmax", X, 1, False)
seed("native_layer_norm", X, (5, 8), real(5, 8), real(5, 8), 1e-5, gives=(F32,) * 3)
seed("native_group_norm", real(3, 8, 5), real(8), real(8), 3, 8, 5, 2, 1e-5, gives=(F32,) * 3)
seed("_native_batch_norm_legit.no_stats", X, real(5), real(5), True, 0.1, 1e-5, gives=(F32,) * 3)
seed("_native_batch_norm_legit_no_training", X, *[real(5)] * 4, 0.1, 1e-5, gives=(F32,) * 3)

seed("linear", X, real(12, 8), real(12), epilogue=Epilogue(ADD, (real(3, 1, 12),)))
seed("linear", real(3, 8), real(12, 8), None, norm=Norm(real(8), 1e-5), epilogue=Epilogue(GATE, (real(1),), True))
seed("linear", X, real(8), None)
seed("mm", half(5, 8), half(8, 12), gives=(F16,))
seed("addmm", real(5, 1), real(5, 8), real(8, 12), 2, 0.5)
seed("addmm", whole(12), whole(5, 8), whole(8, 12), 2, 3, gives=(I64,))
seed("bmm", X, real(3, 8, 12))

IMAGES = real(2, 4, 7, 9)
for _source in ("input", "constant"):
    _window = (1, 2), (1, 0), (1,)
    seed("convolution", IMAGES, real(12, 4, 3, 5, source=_source), real(12), *_window, False, (0,), 1)
    seed("convolution", IMAGES, real(4, 12, 3, 5, source=_source), real(12), *_window, True, (0, 1), 1)
    seed("convolution", IMAGES, real(4, 1, 3, 5, source=_source), None, *_window, False, (0,), 4)
_WINDOW = (1,), (0,), (2,), False, (0,)
seed("convolution", real(5, 6, 9), real(34, 3, 1), real(34), *_WINDOW, 2, epilogue=Epilogue(ADD, (real(34, 1),)))
seed("convolution", half(2, 4, 5, 7, 9), half(12, 4, 3, 1, 3), None, *_WINDOW, 1, gives=(F16,))
seed("col2im", real(5, 18, 10), (4, 7), (2, 3), (1, 2), (0, 1), (2, 1))
seed("col2im", real(6, 9), (1, 9), (1, 3), (1, 1), (0, 1), (1, 1))
for _axes in (1, 2, 3):
    _x, _size, _factors = real(3, 4, *(7, 9, 6)[:_axes]), (5, 11, 8)[:_axes], (1.5, 0.75, 2.0)[:_axes]
    _nearest = f"upsample_nearest{_axes}d _upsample_nearest_exact{_axes}d"
    _smooth = (
        "upsample_linear1d",
        "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        "upsample_trilinear3d",
    )[_axes - 1]
    for _names, _corners in ((_nearest, ()), (_smooth, (False,))):
        seed(_names, _x, _size, *_corners, *[None] * _axes)
        seed(" ".join(f"{name}.vec" for name in _names.split()), _x, None, *_corners, _factors)
    if _axes > 1:
        _window = (3, 2, 3)[:_axes], (2, 1, 2)[:_axes], (1, 0, 1)[:_axes]
        seed(f"max_pool{_axes}d_with_indices", _x, *_window, (1, 2, 1)[:_axes], True, gives=(F32, I64))
        seed(f"avg_pool{_axes}d", _x, *_window, True, False, None)
        seed(f"_adaptive_avg_pool{_axes}d", _x, _size)
        seed(f"adaptive_max_pool{_axes}d", _x, _size, gives=(F32, I64))
        seed(f"grid_sampler_{_axes}d", _x, Operand((3, *_size, _axes)), 0, 1, False)

SCORING = (0.25, 0.0, False, True)
seed("vk.rope", real(3, 5, 12), real(5, 8), real(5, 8), False, 8)
seed("vk.mask_spans", flags(3, 5, 9), gives=(I32,))
seed("vk.cache_slots", whole(5), 9, gives=(I32,))
for _queries, _make in ((1, real), (5, real), (5, half)):
    _q, _new, _kv = _make(3, 6, _queries, 16), _make(3, 2, _queries, 16), _make(3, 2, 9, 16)
    _mask, _cache = (flags(_queries, 9), Operand((_queries, 4), I32)), _make(3, 2, 9, 16, source="buffer")
    _rotation = real(_queries, 8), real(_queries, 8), False, 8
    seed("scaled_dot_product_attention", _q, _kv, _kv, _mask[0], 0.0, False, None, True, gives=(_q.dtype,))
    seed("vk.attention", _q, _kv, _kv, *_mask, SCORING, gives=(_q.dtype,))
    _cached = _cache, _cache, Operand((_queries,), I32), *_rotation
    seed("vk.cached_attention", _q, _new, _new, *_mask, SCORING, *_cached, gives=(_q.dtype,) * 3)
    _normed = *_cached, real(2, 16), 1e-5
    seed("vk.cached_attention/normed", _q, _new, _new, *_mask, SCORING, *_normed, gives=(_q.dtype,) * 3)
    _sinks = real(6, 1, 1)
    seed("vk.attention/sinks", _q, _kv, _kv, *_mask, SCORING, _sinks, gives=(_q.dtype,))
    seed("vk.cached_attention/sinks", _q, _new, _new, *_mask, SCORING, *_cached, _sinks, gives=(_q.dtype,) * 3)
    _pool, _places = _make(7, 2, 4, 16, source="buffer"), Operand((3, 3 + _queries), I32, is_distinct=True)
    _mask, _paged = (flags(_queries, 12), _mask[1]), (_pool, _pool, _places, *_rotation, None, 0.0, None)
    seed("vk.paged_attention", _q, _new, _new, *_mask, SCORING, *_paged, gives=(_q.dtype,) * 3)
    seed("vk.paged_attention/read", _q, *[_make(7, 2, 4, 16)] * 2, *_mask, SCORING, None, _places, gives=(_q.dtype,))
seed("vk.page_places", whole(3, 6), whole(3, 5), whole(3, 5), real(7, 2, 4, 16), gives=(I32,))

_table = real(16, source="constant")
for _format, _levels in [
    (WeightFormat(4, 32, 8), None),
    (WeightFormat(4, 64, 0, "float32", True, 32), _table),
    (WeightFormat(5, 32, 0, "float16", True), None),
    (WeightFormat(6, 64, 32, "float16", False, 16), None),
    (WeightFormat(8, 64, 128, "bfloat16"), None),
]:
    _packed = [Operand((12, size(64)), "uint8", "constant") for size in (_format.code_bytes, _format.scale_bytes)]
    _width = "4bit/general" if _format.bits == 4 else f"{_format.bits}bit"
    _linear, _layout = f"vk.linear{_width}", (_levels, str(_format))
    seed(f"vk.embedding{_width}", whole(3, 5), *_packed, *_layout)
    seed(_linear, real(3, 64), *_packed, real(12), *_layout, epilogue=Epilogue(ADD, (real(3, 12),)))
    _fused = {"norm": Norm(real(64), 1e-5), "epilogue": Epilogue(GATE, (real(1),), True)}
    seed(_linear, real(5, 64), *_packed, None, *_layout, precision="fp16", **_fused)
    for _rows in (1, 5):
        _branch = real(_rows, 64), *_packed, None, *_layout, real(_rows, 64), real(2, 64), 1e-5
        seed(f"vk.linear{_format.bits}bit/adding", *_branch, gives=(F32, F32))
seed("vkcore.dequantize.default", *_packed, *_layout)
_packed = [Operand((12, 32), "uint8", "constant"), half(12, 2, source="constant")]
seed("vk.embedding4bit", whole(3, 5), *_packed)
seed("vk.linear4bit", real(3, 64), *_packed, real(12))
seed("vk_llm.sample.default", real(1500), whole(4), gives=(I64,))

for _length in (12, 67):
    seed("vk.fft", real(3, _length), real(3, _length), 1, None, False, True, 1, gives=(F32, F32))
    seed("vk.fft", real(_length, 5), None, 0, None, True, True, 0, gives=(F32, F32))
seed("vk.fft", real(3, 7), real(3, 7), 1, 12, False, False, 2, gives=(F32, F32))
seed("vk_complex.overlap_add.default", real(2, 5, 12), real(12), 3, 6, 14)
seed("vk.float64", "div", whole(3, 5), whole(5), gives=(I64,))
seed("vk.float64", "sin", whole(3, 5), None, gives=(I64,))
seed("vk.float64", "widen", half(3, 5), None, gives=(I64,))
seed("vk.float64", "narrow", whole(3, 5), None)
for _layer in [
    ("gru", real(4, 3, 30), real(2, 5, 15), real(2, 15), None, real(2, 3, 5), None),
    ("lstm", real(4, 3, 20), real(1, 6, 20), None, real(1, 5, 6), real(1, 3, 6), real(1, 3, 5)),
    ("rnn_tanh", real(4, 3, 5), real(1, 5, 5), None, None, real(1, 3, 5), None),
]:
    seed("vk_rnn.recurrence.default", *_layer, gives=(F32,) * 3)
_slots = whole(5), Operand((5, 300), "int16"), real(5, 300), Operand((5, 10), I32)
seed("vk_llm.sample_batch.default", real(3, 300), whole(3, 8), *_slots, gives=(I32, I64, "int16", F32, I32))

_square, _tall = real(3, 5, 5), real(3, 5, 4)
seed("linalg_lu_factor_ex", _tall, True, False, gives=(F32, I32, I32))
seed("linalg_cholesky_ex", _square, False, False, gives=(F32, I32))
seed("geqrf", _tall, gives=(F32, F32))
seed("_linalg_svd", _tall, False, False, None, gives=(F32,) * 3)
seed("vk_linalg.pinv.default", _tall, real(3), real())
seed("_linalg_check_errors", Operand((3,), I32), "linalg.inv", False, gives=())
seed("linalg_solve_triangular", _square, real(5, 7), True, True, False)
seed("linalg_lu_solve", _square, Operand((3, 5), I32), real(5, 7), True, False)
seed("ormqr", _tall, real(3, 4), real(3, 5, 7), True, False)
