"""Dispatches attention for many queries: on matrix units where it can, and otherwise in float32."""

import math

from vk_attention.ops import key_count
from vkcore.plugin import Call, Expr, Part, Shader, Tensor, tuning

ATTEND, ATTEND_MATRIX = Shader(__file__, "attend"), Shader(__file__, "attend_matrix")
_OCTET = 8  # attend_matrix.comp loads this many elements of a head at once.


def attend_many(call: Call, q: Tensor, k: Tensor, v: Tensor, y: Tensor, scoring: Part, places: Tensor | None) -> None:
    """`scoring` holds the arguments of scores.glsl, and `y` as the result. With `places`, `k` and `v` are paged."""
    keys, scoring.reads["places"] = key_count(q, k, places), places
    scoring.flops = 2 * q.numel // q.shape[3] * keys * (q.shape[3] + v.shape[3])
    (batch, heads, queries, _), head_sizes = q.shape, [-(-x.shape[3] // _OCTET) * _OCTET for x in (q, v)]
    is_half = call.features.matrix_size and all(call.may_halve(x, place) for place, x in enumerate((q, k, v)))
    pads_pages = places and q.shape[3] % _OCTET  # That would copy the whole cache.
    if is_half and not pads_pages and (shape := _matrix_shape(call, batch * heads, queries, keys, *head_sizes)):
        q, k, v = (_in_octets(call, x) for x in (q, k, v))
        _on_matrix_units(call, shape, q, k, v, y, scoring)
    else:
        q, k, v = (x if x.is_aligned(1 if x.shape[3] % 4 else 4) else call.dense(x) for x in (q, k, v))
        _in_float32(call, q, k, v, keys, scoring)


def _operands(q: Tensor, k: Tensor, v: Tensor, rows: int, tile: int) -> Part:
    """The arguments of attend_params.glsl."""
    part = Part(reads={"q": q, "k": k, "v": v}, params={"queries": q.shape[2]})
    for name, x in part.reads.items():
        part.params |= {f"{name}_{axis}_step": x.strides[at] for at, axis in enumerate(("batch", "head", "row"))}
    part.constants |= {"DIM": q.shape[3], "V_DIM": v.shape[3], "ROWS": rows, "TILE": tile}
    return part


def _in_float32(call: Call, q: Tensor, k: Tensor, v: Tensor, keys: int, scoring: Part) -> None:
    (batch, heads, queries, dim), tuned = q.shape, call.features.tuning.attention
    quads = -(-v.shape[3] // 4)
    wanted = 1 << (-(-quads * tuned.own_queries // tuned.own_sums) - 1).bit_length()
    lanes = min(max(wanted, tuned.fewest_lanes), call.features.subgroup_size, tuned.most_lanes)
    own_quads = -(-quads // lanes)
    own_rows = max(min(tuned.own_sums // own_quads, tuned.own_queries), 1)
    rows = tuned.workgroup // lanes * own_rows
    staged_lanes = min(1 << max((tuned.staged_quads // (4 * own_quads * lanes)).bit_length() - 1, 0), lanes)
    slices = -(-dim // (4 * tuned.sliced_quads))
    is_long = keys * max(dim, v.shape[3], 32) > tuning.LONGEST_UNCHECKED_HEAD
    call.dispatch(
        ATTEND,
        groups=batch * heads * -(-queries // rows),
        workgroup=tuned.workgroup,
        constants={
            "OWN_ROWS": own_rows,
            "SLICE": -(-dim // (4 * slices)),
            "STAGED_LANES": staged_lanes,
            "IS_LONG": is_long,
        },
        parts=[_operands(q, k, v, rows, 4 * lanes), scoring],
        fault="this driver cannot loop over {} keys; upgrade it" if is_long else "",
    )


def _in_octets(call: Call, x: Tensor) -> Tensor:
    """`x` with each head aligned to an octet, and padded with zeros to a whole number of them."""
    width, padding = x.shape[3], -x.shape[3] % _OCTET
    if not padding:
        return x if x.is_aligned(_OCTET) else call.dense(x)
    padded = call.empty((*x.shape[:3], width + padding), "float16")
    call.copy(x, padded.narrow(3, 0, width))
    call.elementwise(Expr.of("copy", 0.0).steps(), [], padded.narrow(3, width, padding))
    return padded


def _on_matrix_units(
    call: Call, shape: tuning.AttentionShape, q: Tensor, k: Tensor, v: Tensor, y: Tensor, scoring: Part
) -> None:
    (batch, heads, queries, _), features = q.shape, call.features
    rows = shape.subgroups * shape.strips * features.matrix_size
    padded = y if y.shape[3] == v.shape[3] else call.empty((*y.shape[:3], v.shape[3]), y.dtype, (0, 2, 1, 3))
    constants = {
        "MATRIX": features.matrix_size,
        "KNOWN_LAYOUT": features.known_layout,
        "STRIPS": shape.strips,
        "V_PARTS": shape.v_parts,
        "RESCALE_MARGIN": features.tuning.attention.rescale_margin,
    }
    call.dispatch(
        ATTEND_MATRIX,
        groups=batch * heads * -(-queries // rows) * shape.v_parts,
        workgroup=shape.subgroups * features.subgroup_size,
        writes={"y": padded},
        constants=constants,
        parts=[_operands(q, k, v, rows, shape.keys), scoring],
    )
    if padded is not y:
        call.copy(padded.narrow(3, 0, y.shape[3]), y)


def _matrix_shape(
    call: Call, units: int, queries: int, keys: int, dim: int, v_dim: int
) -> tuning.AttentionShape | None:
    """The shape of the work on matrix units, for `units` heads in all, or None if no shape fits the device."""
    features, tuned, size = call.features, call.features.tuning.attention, call.features.matrix_size
    portable = tuned.portable_shapes if size == 16 else tuned.small_matrix_shapes
    fitting = [
        shape
        for shape in (tuned.matrix_shapes if features.known_layout else portable)
        if max(dim, v_dim) <= shape.widest_head
        and shape.subgroups * features.subgroup_size <= features.max_workgroup
        and _shared_bytes(shape, size, dim, v_dim, features.known_layout) <= features.shared_bytes
    ]
    narrowest = [shape for shape in fitting if shape.widest_head == fitting[0].widest_head]
    for shape in narrowest if keys >= tuned.fewest_keys else ():
        rows = shape.subgroups * shape.strips * size
        blocks = -(-queries // rows)
        waves = units * blocks * shape.v_parts / features.compute_units
        fills = waves >= max(shape.groups_per_unit, tuned.least_busy * math.ceil(waves))
        if fills and blocks * rows <= tuned.most_padding * queries:
            return shape
    return narrowest[-1] if narrowest else None


def _shared_bytes(shape: tuning.AttentionShape, size: int, dim: int, v_dim: int, known_layout: bool) -> int:
    """The size of the shared arrays of attend_matrix.comp."""
    line, strips = size // 8, shape.subgroups * size
    pitches = (-(-dim // size) * line | 1) + (-(-v_dim // (shape.v_parts * size)) * line | 1)
    tiles, spans = shape.keys * pitches, strips * shape.strips
    if known_layout:
        return 16 * (tiles + spans + 4)
    return 16 * (max(tiles, strips * (2 * line + 1)) + strips * (line | 1) + spans + 2 * size * line + 1)
