"""Elementwise ops. They run as formulas where float32 is exact, and otherwise in integer.comp or special.comp."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from vk_aten import formulas
from vk_aten.promotion import common_dtype, dtype_of, is_tensor
from vk_aten.shapes import Shape, broadcast, require_integers
from vk_aten.table import Table
from vkcore.plugin import FLOATS, TYPE_CODES, Call, Expr, Node, Part, Shader, Tensor, walk

OPS = Table()
INTEGER, SPECIAL = Shader(__file__, "integer"), Shader(__file__, "special")
# Gives an op's formula, or None, from its arguments, its result's dtype, and its arguments with Exprs for tensors.
Meaning = Callable[[Sequence[Any], str, Sequence[Any]], Expr | None]

# The position of a name in these lists is its opcode in the shader.
_INTEGER_OPS = (
    "copy add sub mul div floor_divide fmod remainder pow maximum minimum clamp where neg abs sign relu "
    "eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift gcd"
)
_SPECIAL_OPS = (
    "asin, acos, atan, sinh, cosh, asinh, acosh, atanh, erfc, erfinv, lgamma, digamma, special_erfcx, special_ndtri, "
    "i0 special_modified_bessel_i0, special_i0e, special_i1 special_modified_bessel_i1, special_i1e, "
    "signbit, atan2, copysign.Tensor copysign.Scalar, hypot, "
    "special_zeta special_zeta.self_scalar special_zeta.other_scalar"
)
_INTEGER_CODES = {name: code for code, name in enumerate(_INTEGER_OPS.split())}
_INTEGER_ALIASES = {"hardtanh": "clamp"} | dict.fromkeys(("floor", "ceil", "trunc", "round"), "copy")
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")


def as_int64(number: float) -> int:
    return (int(number) + 2**63) % 2**64 - 2**63


def _resize(*args: Any) -> Shape:
    return broadcast(*(arg.shape for arg in args if isinstance(arg, Tensor)))


def refuse_complex(node: Node) -> str | None:
    return "complex numbers are not supported on the GPU" if any(isinstance(a, complex) for a in node.args) else None


def output_like(call: Call, tensors: Sequence[Tensor]) -> Tensor:
    """The first result, laid out like the first of `tensors` that is not broadcast."""
    return call.output(order=next((x.order for x in tensors if x.shape == call.shapes[0] and 0 not in x.strides), None))


def _operands(target: Tensor, operands: Sequence[Any], literal: Callable[[Any], Any]) -> Part:
    """The arguments of operands.glsl, which takes tensors by address and numbers by value."""
    order = target.order
    y = target.permute(order)
    spread = [x.broadcast_to(target.shape).permute(order) if isinstance(x, Tensor) else None for x in operands]
    part = walk([y, *(x or y for x in spread)])
    part.writes["y"], part.params["count"] = y, y.numel
    for name, x, operand in zip("abc", [*spread, None, None], [*operands, None, None], strict=False):
        part.reads[name] = x
        part.params[f"{name}_number"] = literal(0 if x or operand is None else operand)
    return part


def compute_integers(call: Call, name: str, operands: Sequence[Any], target: Tensor, dtype: str = "") -> Tensor:
    """Run one op of integer.comp, with its operands cast to `dtype`, which defaults to the target's."""
    require_integers(target)
    may_fail = name in _DIVISIONS and (isinstance(operands[1], Tensor) or as_int64(operands[1]) % 256 == 0)
    constants = {"OP": _INTEGER_CODES[name], "COMMON_TYPE": TYPE_CODES[dtype or target.dtype]}
    if name == "clamp":
        constants |= {"HAS_LOW": operands[1] is not None, "HAS_HIGH": operands[2] is not None}
    call.dispatch(
        INTEGER,
        threads=target.numel,
        constants=constants,
        parts=[_operands(target, operands, as_int64)],
        fault="integer division by zero" if may_fail else "",
    )
    return target


def choose(call: Call, condition: Tensor, then: Tensor, otherwise: Tensor, target: Tensor) -> Tensor:
    if target.dtype not in FLOATS:
        return compute_integers(call, "where", (condition, then, otherwise), target)
    return evaluate(call, partial(Expr.of, "select"), (condition, then, otherwise), target)


def evaluate(call: Call, function: Callable[..., Expr], args: Sequence[Any], target: Tensor | None = None) -> Tensor:
    """Run `function` of `args`, in which each tensor becomes an Expr."""
    tensors, operands = _as_inputs(args)
    return call.elementwise(function(*operands).steps(), tensors, target)


def _as_inputs(args: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    tensors = list(dict.fromkeys(arg for arg in args if isinstance(arg, Tensor)))
    return tensors, [Expr.input(tensors.index(arg)) if isinstance(arg, Tensor) else arg for arg in args]


def _cast(args: Sequence[Any], operands: Sequence[Any], scalars_too: bool) -> list[Any]:
    """The operands as PyTorch sees them when their common dtype is a half type."""
    dtype = common_dtype(args)

    def cast(arg: Any, operand: Any) -> Any:
        if not isinstance(operand, Expr | int | float) or dtype_of(arg) in (dtype, "bool"):
            return operand
        if not (scalars_too or (is_tensor(arg) and arg.rank)):
            return operand
        if isinstance(operand, Expr):
            return operand.rounded(dtype)
        return operand if operand in range(-256, 257) else Expr.of("copy", operand).rounded(dtype)

    return list(map(cast, args, operands) if dtype in ("float16", "bfloat16") else operands)


def _when_float(function: Callable[..., Expr], scalars_too: bool) -> Meaning:
    return lambda args, dtype, operands: function(*_cast(args, operands, scalars_too)) if dtype in FLOATS else None


def _when_comparing_floats(function: Callable[..., Expr]) -> Meaning:
    return lambda args, _, operands: _when_float(function, True)(args, common_dtype(args), operands)


def _when_bool(function: Callable[..., Expr]) -> Meaning:
    return lambda _, dtype, operands: function(*operands) if dtype == "bool" else None


def _register(names: str, meaning: Meaning | None, *, compares: bool = False) -> None:
    name = names.split()[0].partition(".")[0]

    def build(call: Call, *args: Any) -> Tensor:
        tensors, operands = _as_inputs(args)
        if meaning and (expr := meaning(args, call.dtypes[0], operands)):
            return call.elementwise(expr.steps(), tensors)
        op = "floor_divide" if "floor" in args else _INTEGER_ALIASES.get(name, name)
        numbers = [arg for arg in args if not isinstance(arg, str)]
        return compute_integers(call, op, numbers, output_like(call, tensors), common_dtype(args) if compares else "")

    def formula(node: Node, *operands: Any) -> Expr | None:
        return meaning(node.args, node.output.dtype, operands) if meaning else None

    OPS.add(names, _resize, build, accepts=refuse_complex, live_ints=range(4), formula=formula if meaning else None)


def _special(code: int, call: Call, *args: Any) -> None:
    target = output_like(call, [arg for arg in args if isinstance(arg, Tensor)])
    call.dispatch(SPECIAL, threads=target.numel, constants={"OP": code}, parts=[_operands(target, args, float)])


for _names, _function in formulas.ARITHMETIC.items():
    _register(_names, _when_float(_function, scalars_too=False))
for _names, _function in formulas.CHOICES.items():
    _register(_names, _when_float(_function, scalars_too=True))
for _names, _function in formulas.COMPARISONS.items():
    _register(_names, _when_comparing_floats(_function), compares=True)
for _names, _function in (formulas.TESTS | formulas.BITWISE).items():
    _register(_names, _when_bool(_function))
for _name, _short in (("bitwise_left_shift", "__lshift__"), ("bitwise_right_shift", "__rshift__")):
    _register(f"{_name}.Tensor {_name}.Tensor_Scalar {_name}.Scalar_Tensor {_short}.Tensor {_short}.Scalar", None)
_register("gcd", None)
for _code, _names in enumerate(_SPECIAL_OPS.split(",")):
    OPS.add(_names, _resize, partial(_special, _code))
