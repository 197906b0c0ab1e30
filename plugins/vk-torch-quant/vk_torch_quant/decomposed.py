"""PT2E's `quantized_decomposed` ops as ATen arithmetic.

Each keeps PyTorch's order of multiplying, adding and rounding, since another order moves a value that lies halfway
between two codes. Scales in float64, which GPUs lack, are applied in float32.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

_FLOAT32_EPSILON = 2.0**-23


def _is_number(item: Any) -> bool:
    return not hasattr(item, "dtype")


def _single(item: Any) -> Any:
    """A tensor without its float64, or a number as it is."""
    return item.float() if not _is_number(item) and item.is_floating_point() and item.itemsize == 8 else item


def _scalar(item: Any) -> Any:
    return item if _is_number(item) else item.reshape(())


def _along(axis: int, x: Any, vector: Any) -> Any:
    return vector.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def _inverse(scale: Any) -> Any:
    return 1.0 / scale if _is_number(scale) else _single(scale.reciprocal())


def _codes(x: Any, scale: Any, zero: Any, low: Any, high: Any) -> Any:
    return ((x.float() * _inverse(scale)).round() + _single(zero)).clamp(low, high)


def _values(codes: Any, scale: Any, zero: Any) -> Any:
    return (codes.float() if zero is None else codes.float() - _single(zero)) * _single(scale)


def _quantize_per_tensor(x: Any, scale: Any, zero: Any, low: Any, high: Any, dtype: Any) -> Any:
    return _codes(x, *map(_scalar, (scale, zero, low, high))).to(dtype)


def _dequantize_per_tensor(codes: Any, scale: Any, zero: Any, *_: Any, out_dtype: Any = None) -> Any:
    floats = codes.to(out_dtype) if out_dtype else codes.float()
    return (floats - _single(_scalar(zero))) * _single(_scalar(scale))


def _quantize_per_channel(x: Any, scales: Any, zeros: Any, axis: int, low: int, high: int, dtype: Any) -> Any:
    return _codes(x, _along(axis, x, scales), _along(axis, x, zeros), low, high).to(dtype)


def _dequantize_per_channel(codes: Any, scales: Any, zeros: Any, axis: int, *_: Any, out_dtype: Any = None) -> Any:
    values = _values(codes, _along(axis, codes, scales), None if zeros is None else _along(axis, codes, zeros))
    return values.to(out_dtype) if out_dtype else values


def _fake_quant_per_channel(x: Any, scales: Any, zeros: Any, axis: int, low: int, high: int) -> Any:
    scales, zeros = _along(axis, x, scales.float()), _along(axis, x, zeros.int())
    return _values(_codes(x, scales, zeros, low, high), scales, zeros)


def _quantize_per_token(x: Any, scales: Any, zeros: Any, low: int, high: int, dtype: Any) -> Any:
    return (x * _inverse(scales) + _single(zeros)).round().clamp(low, high).to(dtype)


def _dequantize_per_token(
    codes: Any, scales: Any, zeros: Any, low: int, high: int, dtype: Any, output_dtype: Any
) -> Any:
    return _values(codes, scales, zeros).to(output_dtype)


def _quantize_per_group(x: Any, scales: Any, zeros: Any, low: int, high: int, dtype: Any, size: int) -> Any:
    groups = x.reshape(-1, min(size, x.shape[-1]))
    return _quantize_per_token(groups, scales.reshape(-1, 1), zeros.reshape(-1, 1), low, high, dtype).reshape(x.shape)


def _dequantize_per_group(
    codes: Any, scales: Any, zeros: Any, low: int, high: int, dtype: Any, size: int, output_dtype: Any
) -> Any:
    groups = codes.reshape(-1, min(size, codes.shape[-1]))
    values = _values(groups, scales.reshape(-1, 1), None if zeros is None else zeros.reshape(-1, 1))
    return values.reshape(codes.shape).to(output_dtype)


def _choose_per_tensor(x: Any, low: int, high: int, eps: float, dtype: Any, *, is_symmetric: bool) -> Any:
    least, most = x.amin().reshape(1).clamp(max=0), x.amax().reshape(1).clamp(min=0)
    if is_symmetric:
        scale = (most.maximum(-least) / ((high - low) / 2)).float().clamp(min=eps)
        zero = scale.new_full((1,), 128 if str(dtype) == "torch.uint8" else 0)
    else:
        scale = ((most - least) / float(high - low)).float().clamp(min=eps)
        zero = (low - (least / scale).round()).clamp(low, high)
    return scale.double(), zero.long()


def _choose_per_token(x: Any, dtype: Any) -> Any:
    if str(dtype) != "torch.int8":
        return NotImplemented  # PyTorch refuses it.
    peaks = x.abs().amax(-1, keepdim=True)
    scales = (peaks.float() if str(x.dtype) == "torch.float16" else peaks).clamp(min=1e-5) / 127
    return scales, scales.new_zeros(scales.shape)


def _choose_per_token_asymmetric(x: Any, dtype: Any) -> Any:
    least, most = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
    scales = ((most - least) / 255.0).clamp(min=_FLOAT32_EPSILON)
    least, most = least / scales, most / scales
    zeros = (-128 - least).where((least - 128) + (most + 127) > 0, 127 - most)
    return scales.double(), zeros.clamp(-128, 127).round().long()


def _int8_linear(x: Any, codes: Any, scales: Any) -> Any:
    return (x.float() @ (codes.float() * scales.float()[:, None]).t()).to(x.dtype)


_PT2E: dict[str, Callable[..., Any]] = {
    **{f"quantize_per_tensor.{overload}": _quantize_per_tensor for overload in ("default", "tensor", "tensor2")},
    **{f"dequantize_per_tensor.{overload}": _dequantize_per_tensor for overload in ("default", "tensor", "tensor2")},
    "quantize_per_channel.default": _quantize_per_channel,
    "dequantize_per_channel.default": _dequantize_per_channel,
    "fake_quant_per_channel.default": _fake_quant_per_channel,
    "quantize_per_token.default": _quantize_per_token,
    "dequantize_per_token.default": _dequantize_per_token,
    "quantize_per_channel_group.default": _quantize_per_group,
    "dequantize_per_channel_group.default": _dequantize_per_group,
    "choose_qparams.tensor": partial(_choose_per_tensor, is_symmetric=False),
    "choose_qparams_symmetric.tensor": partial(_choose_per_tensor, is_symmetric=True),
    "choose_qparams_per_token.default": _choose_per_token,
    "choose_qparams_per_token_asymmetric.default": _choose_per_token_asymmetric,
    "convert_element_type.no_fuse": lambda x, dtype: x.to(dtype),
}
DECOMPOSITIONS = {f"quantized_decomposed.{op}": function for op, function in _PT2E.items()}
DECOMPOSITIONS["aten._weight_int8pack_mm.default"] = _int8_linear
