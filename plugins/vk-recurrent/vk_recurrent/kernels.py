"""The dispatches of the ops. Each updates its state in place, and has a variant for one step and one for a prompt."""

import math

from vkcore.plugin import Call, Part, Shader, Tensor, tuning

_CONVOLUTION = Shader(__file__, "causal_convolution")
_DELTA_RULE = Shader(__file__, "delta_rule")
_SELECTIVE_SCAN = Shader(__file__, "selective_scan")
_LOOPS_PER_TOKEN = 4  # No scan runs more loops over its quads than this for a token.


def build_convolution(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, positions: Tensor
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
        parts=[_chunk(call, state, positions)],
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
) -> None:
    (_, _, key_heads, size), (_, _, heads, head_size) = k.shape, v.shape
    part = _by_rows(call, q=q, k=k, v=v, log_decay=log_decay, beta=beta)
    part.constants = {"HEAD_SIZE": head_size, "SHARING_HEADS": heads // key_heads}
    part.constants |= {"NORMALIZE": normalize, "ONE_DECAY": log_decay.rank == 3}
    vectors = ["q", "k"] if log_decay.rank == 3 else ["q", "k", "log_decay"]
    _scan(call, _DELTA_RULE, part, vectors, size, state, positions)


def build_selective_scan(
    call: Call, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor, positions: Tensor
) -> None:
    (_, _, heads), (_, _, groups, size) = dt.shape, b.shape
    part = _by_rows(call, x=x, dt=dt, b=b, c=c)
    part.reads |= {"a": call.dense(a), "d": call.dense(d)}
    part.constants = {"HEAD_SIZE": x.shape[2] // heads, "SHARING_HEADS": heads // groups, "ONE_DECAY": a.rank == 1}
    _scan(call, _SELECTIVE_SCAN, part, ["b", "c"] if a.rank == 1 else ["a", "b", "c"], size, state, positions)


def _chunk(call: Call, state: Tensor, positions: Tensor) -> Part:
    """The arguments of chunk.glsl."""
    rows = positions.shape[1]
    writes = {"y": call.output(), "state": call.updated(state, 1)}
    return Part({"positions": call.dense(positions)}, writes, {"rows": rows}, {"ONE_STEP": rows == 1})


def _by_rows(call: Call, **tensors: Tensor) -> Part:
    """Gives each tensor of shape [batch, rows, ...] to a shader as a matrix of dense rows, with `NAME_stride`."""
    part = Part()
    for name, tensor in tensors.items():
        matrix = call.reshape(tensor, (math.prod(tensor.shape[:2]), math.prod(tensor.shape[2:])))
        part.reads[name] = matrix = matrix if matrix.is_aligned(1) else call.dense(matrix)
        part.params[f"{name}_stride"] = matrix.strides[0]
    return part


def _scan(
    call: Call, shader: Shader, part: Part, vectors: list[str], size: int, state: Tensor, positions: Tensor
) -> None:
    """Dispatches a shader that is built on scan.glsl. `vectors` names what it reads with `load_quad`."""
    (batch, rows), tuned = positions.shape, call.features.tuning.recurrence
    channels, quads = state.numel // (batch * size), -(-size // 4)
    lanes = min(tuned.lanes, call.features.subgroup_size, 1 << (quads - 1).bit_length())
    held = -(-quads // lanes)
    is_aligned = size % 4 == 0 and all(part.reads[name].is_aligned(4) for name in vectors)
    # A row takes a turn of the loop over tokens or over padding, and those of any inner loop that the driver keeps.
    longest = tuning.LONGEST_LOOP // (2 + _LOOPS_PER_TOKEN * (held + 1))
    parts = [part, _chunk(call, state, positions)]
    for begin in range(0, rows, longest):
        call.dispatch(
            shader,
            groups=batch * -(-channels * lanes // tuned.workgroup),
            workgroup=tuned.workgroup,
            params={"begin": begin, "end": min(begin + longest, rows), "channels": channels},
            constants={"SIZE": size, "LANES": lanes, "QUADS": held, "ALIGNED": is_aligned},
            parts=parts,
        )
