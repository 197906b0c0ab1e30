"""The dispatches of the ops. Each updates its state in place, and has a variant for one step and one for a prompt."""

import math

from vkcore.plugin import Call, Part, Shader, Tensor, tuning

_CONVOLUTION = Shader(__file__, "causal_convolution")
_DELTA_RULE, _DELTA_TERMS, _DELTA_BLOCKS = (Shader(__file__, f"delta_{name}") for name in ("rule", "terms", "blocks"))
_SELECTIVE_SCAN = Shader(__file__, "selective_scan")
_STATE_FLOPS = 16  # about what a token costs for each element of the state
_MOST_BLOCK_TOKENS = 8  # delta_blocks.comp is written for no more.
_LOOPS_PER_TOKEN = 4  # No scan runs more loops over its quads than this for a token.


def build_convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> None:
    batch, rows, channels = x.shape
    taps = weight.shape[1]
    # Only a channel's first thread touches its state, so that thread must take every row that looks back into it.
    run = 1 if rows == 1 else max(call.features.tuning.recurrence.convolved_rows, taps)
    call.dispatch(
        _CONVOLUTION,
        threads=batch * -(-rows // run) * channels,
        workgroup=call.features.tuning.recurrence.workgroup,
        reads={"x": x, "weight": call.dense(weight), "bias": bias and call.dense(bias)},
        params={"batch": batch, "channels": channels}
        | dict(zip(("sequence_stride", "row_stride", "channel_stride"), x.strides, strict=True)),
        constants={"TAPS": taps, "RUN": run, "SILU": silu},
        parts=[_chunk(call, state, positions, slots)],
        fault="the chunk has too much padding for this driver" if rows > 1 else "",
    )


def build_delta_rule(
    call: Call,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    normalize: bool,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> None:
    (_, _, key_heads, size), (_, _, heads, head_size) = k.shape, v.shape
    keys, values, gates = _by_rows(call, q=q, k=k), _by_rows(call, v=v), _by_rows(call, log_decay=log_decay, beta=beta)
    keys.constants, values.constants = {"SHARING_HEADS": heads // key_heads}, {"HEAD_SIZE": head_size}
    gates.constants = {"NORMALIZE": normalize}
    has_quads = size % 4 == head_size % 4 == 0 and all(x.is_aligned(4) for x in keys.reads.values())
    rows, tuned = positions.shape[1], call.features.tuning.recurrence
    if log_decay.rank == 3 and has_quads and rows >= tuned.fewest_blocked_rows and call.features.subgroup_size >= 8:
        _delta_in_blocks(call, keys, values, gates, state, positions, slots)
        return
    gates.constants["ONE_DECAY"] = log_decay.rank == 3
    vectors = [*keys.reads.values(), *([] if log_decay.rank == 3 else [gates.reads["log_decay"]])]
    lanes = tuned.delta_step_lanes if rows == 1 else tuned.delta_lanes
    _scan(call, _DELTA_RULE, [keys, values, gates], vectors, size, lanes, state, positions, slots)


def _delta_in_blocks(
    call: Call, keys: Part, values: Part, gates: Part, state: Tensor, positions: Tensor, slots: Tensor | None
) -> None:
    """blocks_of_tokens.glsl says how."""
    (batch, rows), (_, heads, size, head_size) = positions.shape, state.shape
    features, tuned = call.features, call.features.tuning.recurrence
    tokens = min(features.subgroup_size // 4, _MOST_BLOCK_TOKENS)
    blocks = -(-rows // tokens)
    terms = call.empty([batch, heads, blocks, tokens, 4 + 2 * tokens], "float32")
    shared = Part({"positions": call.dense(positions)}, {}, {"rows": rows, "heads": heads})
    shared.constants = {"TOKENS": tokens, "SIZE": size}
    call.dispatch(
        _DELTA_TERMS,
        groups=batch * heads * blocks,
        workgroup=max(tokens * tokens, tuned.terms_workgroup),
        writes={"terms": terms},
        parts=[shared, keys, gates],
    )
    longest = max(_longest_scan(-(-size // (16 * tokens)) + tokens) // tokens, 1)
    parts = [shared, keys, values, _chunk(call, state, positions, slots)]
    for begin in range(0, blocks, longest):
        call.dispatch(
            _DELTA_BLOCKS,
            threads=batch * heads * head_size * tokens,
            workgroup=tuned.workgroup,
            reads={"terms": terms},
            params={"batch": batch, "begin": begin, "end": min(begin + longest, blocks)},
            parts=parts,
            flops=_STATE_FLOPS * batch * heads * head_size * size * tokens * min(longest, blocks - begin),
        )


def build_selective_scan(
    call: Call,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> None:
    (_, _, heads), (_, _, groups, size) = dt.shape, b.shape
    part = _by_rows(call, x=x, dt=dt, b=b, c=c)
    part.reads |= {"a": call.dense(a), "d": call.dense(d)}
    part.constants = {"HEAD_SIZE": x.shape[2] // heads, "SHARING_HEADS": heads // groups, "ONE_DECAY": a.rank == 1}
    vectors = [part.reads[name] for name in ("bc" if a.rank == 1 else "abc")]
    lanes = call.features.tuning.recurrence.selective_lanes
    _scan(call, _SELECTIVE_SCAN, [part], vectors, size, lanes, state, positions, slots)


def _chunk(call: Call, state: Tensor, positions: Tensor, slots: Tensor | None) -> Part:
    """The arguments of chunk.glsl and slots.glsl."""
    rows = positions.shape[1]
    writes = {"y": call.output(), "state": call.updated(state, 1)}
    part = Part({"positions": call.dense(positions), "slots": None}, writes, {"rows": rows}, {"ONE_STEP": rows == 1})
    if slots:
        part.reads["slots"] = slots = slots if slots.strides[1] == 1 else call.dense(slots)
        part.constants |= {"SLOTS_STRIDE": slots.strides[0], "SLOT_COUNT": state.shape[0]}
    return part


def _by_rows(call: Call, **tensors: Tensor) -> Part:
    """Gives each tensor of shape [batch, rows, ...] to a shader as a matrix of dense rows, with `NAME_stride`."""
    part = Part()
    for name, tensor in tensors.items():
        matrix = call.reshape(tensor, (math.prod(tensor.shape[:2]), math.prod(tensor.shape[2:])))
        part.reads[name] = matrix = matrix if matrix.is_aligned(1) else call.dense(matrix)
        part.params[f"{name}_stride"] = matrix.strides[0]
    return part


def _longest_scan(quads: int) -> int:
    """A row takes a turn of the loop over tokens or over padding, and those of any inner loop that the driver keeps."""
    return tuning.LONGEST_LOOP // (2 + _LOOPS_PER_TOKEN * (quads + 1))


def _scan(
    call: Call,
    shader: Shader,
    parts: list[Part],
    vectors: list[Tensor],
    size: int,
    lanes: int,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> None:
    """Dispatches a shader that is built on scan.glsl. `vectors` are what it reads with `load_quad`."""
    (batch, rows), tuned = positions.shape, call.features.tuning.recurrence
    channels, quads = math.prod(state.shape[1:]) // size, -(-size // 4)
    lanes = max(lanes, 1 << ((quads - 1) // tuned.most_held_quads).bit_length())
    lanes = min(lanes, call.features.subgroup_size, 1 << (quads - 1).bit_length())
    held = -(-quads // lanes)
    is_aligned = size % 4 == 0 and all(vector.is_aligned(4) for vector in vectors)
    longest, parts = _longest_scan(held), [*parts, _chunk(call, state, positions, slots)]
    for begin in range(0, rows, longest):
        call.dispatch(
            shader,
            groups=batch * -(-channels * lanes // tuned.workgroup),
            workgroup=tuned.workgroup,
            params={"begin": begin, "end": min(begin + longest, rows), "channels": channels},
            constants={"SIZE": size, "LANES": lanes, "QUADS": held, "ALIGNED": is_aligned},
            parts=parts,
            flops=_STATE_FLOPS * batch * channels * size * min(longest, rows - begin),
        )
