"""Dispatches `alpha * a @ b.T + beta * bias` for a [batch, rows, depth] and b [batch, cols, depth]."""

from vkcore.plugin import FLOATS, Call, Part, Shader, Tensor, tile, tuning

TILED, MATRIX, VECTOR, INTEGER = (
    Shader(__file__, name) for name in ("matmul", "matmul_matrix", "matmul_vector", "matmul_integer")
)


def multiply(
    call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None, beta: float = 1, alpha: float = 1, left: int = 0
) -> None:
    """Writes the product into the call's result, applying `call.norm` to `a` and `call.epilogue` to the product.

    `bias` broadcasts to [batch * rows, cols]. `left` is the position of `a` among the op's arguments.
    """
    (batch, rows, depth), cols = a.shape, b.shape[1]
    bias = None if bias is None or beta == 0 else bias.broadcast_to((batch * rows, cols))
    if call.dtypes[0] not in FLOATS:
        _multiply_integers(call, a, b, bias, int(beta), int(alpha))
        return
    if alpha == 0:  # As in BLAS, the operands are then not read, so their NaNs do not reach the result.
        a, b, depth = a.narrow(2, 0, 0), b.narrow(2, 0, 0), 0
    store = call.store_with_epilogue()
    store.constants["WHOLE_QUADS"] &= cols > 1  # A product with a vector has one column, whatever its shape says.
    parts = [store, _bias(call, bias, beta, alpha)]
    if rows <= call.features.tuning.matvec.most_rows and 0 < depth <= tuning.LONGEST_DOT_PRODUCT and b.strides[2] == 1:
        _multiply_vectors(call, a, b, parts)
        return
    on_matrix_units = bool(call.features.tile_matrix) and b.dtype == "float16"
    if on_matrix_units and call.exceeds_half:
        a = call.scaled_halves(a, call.norm)
        parts.append(Part(constants={"SCALED_ROWS": True}))
    else:
        on_matrix_units &= call.may_halve(a, left)
        if call.norm:
            a = call.normalized(a, call.norm, "float16" if on_matrix_units else "float32")
    tiling = tile(call, rows, cols, depth, batch=batch, matrix_units=on_matrix_units)
    call.dispatch(
        MATRIX if on_matrix_units else TILED,
        groups=tiling.groups,
        workgroup=tiling.workgroup,
        parts=[*parts, tiling.part, _operands(a, b, vector=8 if on_matrix_units else 4)],
    )


def _operands(a: Tensor, b: Tensor, vector: int = 0) -> Part:
    part = Part(reads={"a": a, "b": b})
    for name, operand in part.reads.items():
        part.params |= dict(zip((f"{name}_batch", f"{name}_line", f"{name}_step"), operand.strides, strict=True))
        if vector:
            part.constants[f"{name.upper()}_VECTORS"] = operand.is_aligned(vector) and operand.shape[2] % vector == 0
    return part


def _bias(call: Call, bias: Tensor | None, beta: float, alpha: float) -> Part:
    part = Part(reads={"bias": None}, constants={"ALPHA": float(alpha), "BETA": float(beta)})
    if bias is not None:
        compact = [size if stride else 1 for size, stride in zip(bias.shape, bias.strides, strict=True)]
        part.reads["bias"] = call.dense(bias.strided(compact, bias.strides))
        part.constants["BIAS_AXES"] = 2 * (compact[0] > 1) + (compact[1] > 1)
    return part


def _multiply_vectors(call: Call, a: Tensor, b: Tensor, parts: list[Part]) -> None:
    (batch, rows, depth), cols = a.shape, b.shape[1]
    scale, eps = call.norm or (None, 0.0)
    features, tuned, pairs = call.features, call.features.tuning.matvec, batch * -(-cols // 2)
    is_narrow = pairs <= tuned.narrow_pairs_per_unit * features.compute_units and depth >= tuned.least_narrow_depth
    workgroup = min(tuned.narrow_workgroup, features.max_workgroup) if is_narrow else tuned.workgroup
    ahead = tuned.narrow_loads_in_flight if is_narrow else tuned.loads_in_flight
    call.dispatch(
        VECTOR,
        threads=pairs * (workgroup if is_narrow else features.subgroup_size),
        workgroup=workgroup,
        reads={"scale": scale and call.dense(scale.broadcast_to((depth,)))},
        params={"batches": batch, "cols": cols, "depth": depth, "eps": float(eps)},
        constants={"ROWS": rows, "NORM": bool(call.norm), "AHEAD": ahead, "NARROW": is_narrow},
        parts=[*parts, _operands(a, b, vector=4)],
    )


def _multiply_integers(call: Call, a: Tensor, b: Tensor, bias: Tensor | None, beta: int, alpha: int) -> None:
    (batch, rows, depth), cols = a.shape, b.shape[1]
    y = call.reshape(call.output(), (batch * rows, cols))
    for start in range(0, max(depth, 1), tuning.LONGEST_DOT_PRODUCT):
        length = min(depth - start, tuning.LONGEST_DOT_PRODUCT)
        line, step = bias.strides if bias else (0, 0)
        sizes = {"count": y.numel, "rows": rows, "cols": cols, "depth": length, "bias_line": line, "bias_step": step}
        call.dispatch(
            INTEGER,
            threads=y.numel,
            reads={"bias": bias},
            writes={"y": y},
            params=sizes | {"alpha": alpha, "beta": beta},
            parts=[_operands(a.narrow(2, start, length), b.narrow(2, start, length))],
            flops=8 * y.numel * length,  # without tiles, each term costs two loads too
        )
        bias, beta = y, 1
