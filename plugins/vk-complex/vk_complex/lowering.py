"""Rewrites each complex64 tensor as two float32 tensors, so that kernels and fusions for real numbers serve it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vk_complex import arithmetic
from vk_complex.arithmetic import Complex
from vk_complex.fft import FFT
from vk_complex.pairs import AS_COMPLEX, AS_REAL
from vk_complex.reals import Real
from vkcore.plugin import GPU_DTYPES, Emulation, Graph, Node, PassContext, Value

Parts = tuple[Value, ...]
CAST = "aten._to_copy.default"
# These are linear in the named arguments, with real coefficients.
_LINEAR = {
    "aten.sum.dim_IntList": ("self",),
    "aten.mean.dim": ("self",),
    "aten.mean.default": ("self",),
    "aten.cumsum.default": ("self",),
    "aten.index_put.default": ("self", "values"),
    "aten.scatter_add.default": ("self", "src"),
}
# These fill some or all of their result with the named argument.
_FILLS = {
    "aten.full.default": "fill_value",
    "aten.full_like.default": "fill_value",
    "aten.scalar_tensor.default": "s",
    "aten.fill.Scalar": "value",
    "aten.constant_pad_nd.default": "value",
    "aten.empty.memory_format": "",
    "aten.empty_permuted.default": "",
    "aten.empty_strided.default": "",
}


def lower_complex(graph: Graph, context: PassContext) -> int:
    count = _Complex64.rewrite(graph, context)
    # PyTorch gives the imaginary part of a conjugate as a real tensor that is negated lazily.
    for node in graph.find("aten._neg_view.default"):
        if context.impl(node.copy(op="aten.neg.default")):
            graph.edit(node, op="aten.neg.default")
    return count


class _Complex64(Emulation):
    dtype = "complex64"

    def split_array(self, array: np.ndarray) -> Sequence[np.ndarray]:
        return np.array(array.real), np.array(array.imag)

    def convert(self, value: Value) -> Parts:
        real = self._as_float(value)
        return real, self._filled(real, 0)

    def split(self, value: Value) -> Parts:
        return self._unstack(self.graph.add(AS_REAL, [value], value.like(shape=(*value.shape, 2), dtype="float32")))

    def join(self, parts: Parts, like: Value) -> Value:
        return self.graph.add(AS_COMPLEX, [self._stack(parts)], like.like())

    def compute(self, node: Node) -> Parts | Value:
        if any(value.is_scalar or value.dtype not in {*GPU_DTYPES, self.dtype} for value in node.outputs):
            raise NotImplementedError
        if node.op in arithmetic.FUNCTIONS:
            return self._result(node, arithmetic.FUNCTIONS[node.op](*map(self._operand, node.args)))
        if node.op in _FILLS:
            return self._fill(node)
        if node.op in _LINEAR and node.output.dtype == self.dtype:
            plain = node.copy(args={"dtype": None}) if "dtype" in node.named else node
            return self.on_each_part(plain, _LINEAR[node.op])[0]
        if node.op not in _RULES:
            raise NotImplementedError
        return _RULES[node.op](self, node)

    def _as_float(self, value: Value) -> Value:
        if value.is_scalar:
            return self.graph.add("aten.scalar_tensor.default", [value, "float32"], Value("float32"))
        return self._cast(value, "float32")

    def _cast(self, value: Value, dtype: str) -> Value:
        args = {"self": value, "dtype": dtype, "non_blocking": False}
        return value if value.dtype == dtype else self.graph.add(CAST, args, value.like(dtype=dtype))

    def _filled(self, like: Value, number: float) -> Value:
        return self.graph.add("aten.full_like.default", [like, number, "float32"], like.like(dtype="float32"))

    def _stack(self, parts: Parts) -> Value:
        graph, shape = self.graph, parts[0].shape
        columns = [graph.add("aten.unsqueeze.default", [x, len(shape)], x.like(shape=(*shape, 1))) for x in parts]
        return graph.add("aten.cat.default", [columns, len(shape)], parts[0].like(shape=(*shape, 2)))

    def _unstack(self, pairs: Value) -> Parts:
        axis, shape = pairs.rank - 1, pairs.shape[:-1]
        return tuple(self.graph.add("aten.select.int", [pairs, axis, at], pairs.like(shape=shape)) for at in (0, 1))

    def _operand(self, arg: Any) -> Complex:
        if not isinstance(arg, Value):
            return Complex(arg.real, arg.imag) if isinstance(arg, complex) else Complex(float(arg))
        if arg.dtype.startswith("complex"):
            return Complex(*(Real(self.graph, part) for part in self.parts(arg)))
        return Complex(Real(self.graph, self.parts(arg)[0] if arg.is_constant else self._as_float(arg)))

    def _result(self, node: Node, result: Complex | Real) -> Parts | Value:
        """A part may be a number, or lack axes that only the other part has. Both get the full shape."""
        if isinstance(result, Real):
            return result.value

        def spread(part: Real | float) -> Value:
            if isinstance(part, Real) and part.value.shape == node.output.shape:
                return part.value
            first, *others = (self._operand(value).real for value in node.inputs)
            whole = sum(others, first).value
            if not isinstance(part, Real):
                return self._filled(whole, part)
            return self.graph.add("aten.copy.default", [whole, part.value, False], node.output.like(dtype="float32"))

        return tuple(map(spread, result))

    def _fill(self, node: Node) -> Parts | Value:
        name, named = _FILLS[node.op], node.named
        sources = self.parts(named["self"]) if "self" in named else ()
        if node.output.dtype != self.dtype:  # It takes only its shape from a complex tensor.
            return self.graph.add(node.op, named | {"self": sources[0]}, node.output.like())
        number, parts = named.get(name, 0), []
        for at, part in enumerate((number.real, number.imag) if isinstance(number, complex) else (number, 0)):
            changes = {name: part, "dtype": "float32"} | ({"self": sources[at]} if sources else {})
            args = {key: changes.get(key, arg) for key, arg in named.items()}
            parts.append(self.graph.add(node.op, args, node.output.like(dtype="float32")))
        return tuple(parts)

    def _to_copy(self, node: Node) -> Parts | Value:
        parts = self.parts(node.source)
        if node.output.dtype == "bool":
            return Real(self.graph, parts[0]).test("logical_or", Real(self.graph, parts[1])).value
        return parts if node.output.dtype == self.dtype else self._cast(parts[0], node.output.dtype)

    def _polar(self, node: Node) -> Parts | Value:
        size = node["abs"]
        filler = size.made_by("aten.full_like.default", "aten.full.default")
        is_one = filler["fill_value"] == 1 if filler else size.is_constant and (size.data == 1).all()
        factor = 1.0 if is_one else self._operand(size).real
        return self._result(node, arithmetic.polar(factor, self._operand(node["angle"]).real))

    def _product(self, node: Node, op: str, left: Value, right: Value, *rest: Any) -> Complex:
        (a, b), (c, d) = self.parts(left), self.parts(right)
        ac, bd, ad, bc = (
            Real(self.graph, self.graph.add(op, [x, y, *rest], node.output.like(dtype="float32")))
            for x, y in ((a, c), (b, d), (a, d), (b, c))
        )
        return Complex(ac - bd, ad + bc)

    def _matmul(self, node: Node) -> Parts | Value:
        return self._result(node, self._product(node, node.op, node["self"], node["mat2"]))

    def _plus(self, node: Node, product: Complex, term: Any, factor: Any = 1) -> Parts | Value:
        if term is not None and factor != 0:
            product = arithmetic.add(product, self._operand(term), self._operand(factor))
        return self._result(node, product)

    def _addmm(self, node: Node) -> Parts | Value:
        product = self._product(node, "aten.mm.default", node["mat1"], node["mat2"])
        return self._plus(node, arithmetic.multiply(product, self._operand(node["alpha"])), node["self"], node["beta"])

    def _linear(self, node: Node) -> Parts | Value:
        return self._plus(node, self._product(node, node.op, node["input"], node["weight"], None), node["bias"])

    def _norm(self, node: Node) -> Value:
        """Only the Euclidean norm, which is that of all the parts together."""
        if node["ord"] != 2:
            raise NotImplementedError
        real, imag = self._operand(node.source)
        squares = (real * real + imag * imag).value
        total = self.graph.add(
            "aten.sum.dim_IntList", [squares, node["dim"], node["keepdim"], None], node.output.like()
        )
        return Real(self.graph, total).map("sqrt").value

    def _transform(self, node: Node, parts: Sequence[Value | None], axis: int, **changes: Any) -> Parts:
        """The node's transform along one of its axes."""
        assert parts[0]
        shape = list(parts[0].shape)
        shape[axis] = node.output.shape[axis]
        forward = node.named.get("forward", node.op == "aten._fft_r2c.default")
        args = {"real": parts[0], "imag": parts[1], "axis": axis, "size": None, "onesided": False, "forward": forward}
        outputs = tuple(node.output.like(shape=shape, dtype="float32") for _ in parts)
        return self.graph.insert(Node(FFT, args | {"normalization": node["normalization"]} | changes, outputs)).outputs

    def _along(self, node: Node, parts: Parts, axes: Sequence[int]) -> Parts:
        for axis in axes:
            parts = self._transform(node, parts, axis)
        return parts

    def _complex_to_complex(self, node: Node) -> Parts:
        return self._along(node, self.parts(node.source), node["dim"])

    def _real_to_complex(self, node: Node) -> Parts:
        *others, last = node["dim"]
        return self._along(node, self._transform(node, (node.source, None), last, onesided=node["onesided"]), others)

    def _complex_to_real(self, node: Node) -> Value:
        *others, last = node["dim"]
        parts = self._along(node, self.parts(node.source), others)
        return self._transform(node, parts, last, size=node["last_dim_size"])[0]


_RULES: dict[str, Callable[[_Complex64, Node], Parts | Value]] = {
    AS_REAL: lambda self, node: self._stack(self.parts(node.source)),
    AS_COMPLEX: lambda self, node: self._unstack(node.source),
    CAST: _Complex64._to_copy,
    "aten.polar.default": _Complex64._polar,
    "aten.mm.default": _Complex64._matmul,
    "aten.bmm.default": _Complex64._matmul,
    "aten.addmm.default": _Complex64._addmm,
    "aten.linear.default": _Complex64._linear,
    "aten.linalg_vector_norm.default": _Complex64._norm,
    "aten._fft_c2c.default": _Complex64._complex_to_complex,
    "aten._fft_r2c.default": _Complex64._real_to_complex,
    "aten._fft_c2r.default": _Complex64._complex_to_real,
}
