"""The kernel of one recurrent layer. torch_ops.py defines the op and its arguments."""

from typing import Any

from vkcore.plugin import Call, Shader, Tensor, tuning

RECURRENCE = "vk_rnn.recurrence.default"
GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_PROJECTION = "projection"
_CELLS = (*GATES, _PROJECTION)  # in the order of the shader's codes
_SHADER = Shader(__file__, "recurrence")
_WORKGROUP, _MOST_SUMS = 256, 1024  # The shader has room for this many sums, and for a state as wide.


def resize(
    cell: str,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
) -> list[tuple[int, ...]]:
    if cell not in GATES or (cell == "lstm") != (memory is not None) or (projection and not memory):
        raise ValueError(f"no cell {cell!r} has these arguments")
    (steps, batch, _), (directions, width, rows) = gates.shape, weight.shape
    units = rows // GATES[cell]
    expected = [
        (gates, (steps, batch, directions * rows)),
        (weight, (directions, width if projection else units, units * GATES[cell])),
        (bias, (directions, rows)),
        (projection, (directions, units, width)),
        (hidden, (directions, batch, width)),
        (memory, (directions, batch, units)),
    ]
    for tensor, shape in expected:
        if tensor and tensor.shape != shape:
            raise ValueError(f"an argument of the layer has shape {list(tensor.shape)}, not {list(shape)}")
    if directions not in (1, 2) or not steps or not 0 < min(units, width) <= max(units, width) <= tuning.LONGEST_LOOP:
        raise ValueError(f"no layer has {steps} steps, {directions} directions and {units} units")
    return [(steps, batch, directions * width), hidden.shape, memory.shape if memory else (0,)]


def build(
    call: Call,
    cell: str,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    hidden: Tensor,
    memory: Tensor | None,
) -> list[Tensor]:
    """The states are kept as float32. A dispatch reads the hidden state from one tensor and writes it to another."""
    y, steps, (directions, batch, _) = call.output(), gates.shape[0], hidden.shape
    weight, projection = call.dense(weight), projection and call.dense(projection)
    memory = memory and call.copy(memory, call.empty(memory.shape, "float32"))
    operands = {"gates": call.dense(gates), "bias": bias and call.dense(bias)}
    source, states = call.dense(hidden, "float32"), [call.empty(hidden.shape, "float32") for _ in range(2)]
    unprojected = memory and projection and call.empty(memory.shape, "float32")
    is_small = weight.numel // directions <= tuning.RNN_LOOPED_WEIGHTS and max(weight.shape[1:]) <= _MOST_SUMS
    is_looped = is_small and not projection

    def dispatch(kind: str, matrix: Tensor, reads: dict[str, Any], writes: dict[str, Any], first: int) -> int:
        """Returns how many steps it took."""
        gate_count, (_, depth, rows) = GATES.get(kind, 1), matrix.shape
        units = rows // gate_count
        own = units if is_looped else min(units, tuning.RNN_STEP_ROWS // gate_count)
        slices = max(1, min(_WORKGROUP // (own * gate_count), depth))
        # A step's loop iterations, doubled since a driver that limits them counts each loop's entry and exit too.
        turns = 2 * -(-own * gate_count // _WORKGROUP) * (-(-depth // slices) + gate_count * (slices + 2) + 4)
        count = min(steps - first, tuning.LONGEST_LOOP // turns) if is_looped else 1
        sizes = {"steps": steps, "batch": batch, "directions": directions, "depth": depth, "units": units}
        call.dispatch(
            _SHADER,
            groups=directions * batch * -(-units // own),
            workgroup=_WORKGROUP,
            reads={"gates": None, "bias": None, "weight": matrix} | reads,
            writes={"memory": None, "y": None} | writes,
            params=sizes | {"share": own, "slices": slices, "first": first, "count": count},
            constants={"CELL": _CELLS.index(kind), "IS_LOOPED": is_looped, "CAPACITY": _MOST_SUMS},
            fault="the driver ended the loops of a recurrent layer early. Use a newer driver" if is_looped else "",
            flops=8 * count * batch * matrix.numel,  # without tiles, each term costs two loads too
        )
        return count

    done = 0
    while done < steps:
        target, reads = states[source is states[0]], operands | {"source": source}
        if projection:
            dispatch(cell, weight, reads, {"target": unprojected, "memory": memory}, done)
            done += dispatch(_PROJECTION, projection, {"source": unprojected}, {"target": target, "y": y}, done)
        else:
            done += dispatch(cell, weight, reads, {"target": target, "memory": memory, "y": y}, done)
        source = target
    return [y, call.dense(source, call.dtypes[1]), call.dense(memory, call.dtypes[2]) if memory else call.output(2)]
