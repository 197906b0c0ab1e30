"""The plugin's ops, the shapes of their results, and which nodes the kernels accept. `torch_ops` says what they do."""

import math

from vkcore.plugin import FLOATS, Node, OpSchema, Tensor, Value

CONVOLUTION = "vk_recurrent.causal_convolution.default"
DELTA_RULE = "vk_recurrent.delta_rule.default"
SELECTIVE_SCAN = "vk_recurrent.selective_scan.default"
SCHEMAS = (
    OpSchema(CONVOLUTION, ("x", "weight", "bias", "silu", "state", "positions", "slots")),
    OpSchema(DELTA_RULE, ("query", "key", "value", "log_decay", "beta", "normalize", "state", "positions", "slots")),
    OpSchema(SELECTIVE_SCAN, ("x", "dt", "a", "b", "c", "d", "state", "positions", "slots")),
)
# A kernel holds one vector of the state in registers. These are that vector's axis, and its greatest length.
_HELD = {CONVOLUTION: (-1, 16), DELTA_RULE: (-2, 256), SELECTIVE_SCAN: (-1, 256)}

Shapes = list[tuple[int, ...]]


def accepts(node: Node) -> str | None:
    tensors = [x for name, x in node.named.items() if isinstance(x, Value) and name not in ("positions", "slots")]
    state, (axis, longest) = node["state"], _HELD[node.op]
    if state.dtype != "float32" or any(x.dtype not in FLOATS for x in (*tensors, *node.outputs)):
        return "it takes floats, and a float32 state"
    if state.rank < 3 or not isinstance(state.shape[axis], int) or not 0 < state.shape[axis] <= longest:
        return f"axis {axis} of the state must have a fixed size of 1 to {longest}"
    return None


def convolution_shapes(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, state: Tensor, positions: Tensor, slots: Tensor | None
) -> Shapes:
    batch, rows = _chunk(positions)
    channels, taps = weight.shape
    _expect("x", x, (batch, rows, channels))
    _expect("state", state, (_slot_count(state, positions, slots), channels, taps))
    if bias:
        _expect("bias", bias, (channels,))
    return [x.shape, state.shape]


def delta_rule_shapes(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    normalize: bool,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> Shapes:
    chunk = _chunk(positions)
    (_, _, key_heads, key_size), (_, _, heads, value_size) = k.shape, v.shape
    _expect_groups(heads, key_heads)
    _expect("query", q, (*chunk, key_heads, key_size))
    _expect("key", k, q.shape)
    _expect("value", v, (*chunk, heads, value_size))
    _expect("log_decay", log_decay, (*chunk, heads), (*chunk, heads, key_size))
    _expect("beta", beta, (*chunk, heads))
    _expect("state", state, (_slot_count(state, positions, slots), heads, key_size, value_size))
    return [v.shape, state.shape]


def selective_scan_shapes(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    state: Tensor,
    positions: Tensor,
    slots: Tensor | None,
) -> Shapes:
    chunk = _chunk(positions)
    (_, _, heads), (_, _, groups, size), channels = dt.shape, b.shape, math.prod(state.shape[1:-1])
    _expect_groups(channels, heads)
    _expect_groups(heads, groups)
    _expect("x", x, (*chunk, channels))
    _expect("dt", dt, (*chunk, heads))
    _expect("a", a, (heads,), (heads, size))
    _expect("b", b, (*chunk, groups, size))
    _expect("c", c, b.shape)
    _expect("d", d, (heads,))
    _expect("state", state, (_slot_count(state, positions, slots), *state.shape[1:-1], size))
    return [x.shape, state.shape]


def _chunk(positions: Tensor) -> tuple[int, ...]:
    if positions.dtype != "int64" or positions.rank != 2 or positions.shape[1] < 1:
        raise ValueError("positions must be int64 of shape [batch, rows], with at least one row")
    return positions.shape


def _slot_count(state: Tensor, positions: Tensor, slots: Tensor | None) -> int:
    if not slots:
        return positions.shape[0]
    if (slots.dtype, slots.shape) != ("int64", (positions.shape[0], 2)) or not 0 < state.numel < 2**32:
        raise ValueError("slots must be int64 of shape [batch, 2], into a state of 1 to 2**32 - 1 elements")
    return state.shape[0]


def _expect(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, where the other arguments need {wanted}")


def _expect_groups(count: int, groups: int) -> None:
    if not 0 < groups <= count or count % groups:
        raise ValueError(f"{count} heads or channels cannot be divided into {groups} groups")
