"""The product for a few tokens, as in decoding. Each pair reads its own expert's rows, and no other expert is read."""

from vk_experts.ops import BLOCK, Product, choice_fault
from vkcore.plugin import Call, Part, Shader, WeightFormat

MATVEC, MATVEC_DOT, MATVEC_FLOAT = (Shader(__file__, name) for name in ("matvec", "matvec_dot", "matvec_float"))
# The most shared memory that a block of x takes as integers and as floats, and that all else takes, in bytes.
_INTEGER_BLOCK_BYTES, _FLOAT_BLOCK_BYTES, _OTHER_SHARED_BYTES = 80, 128, 2560


def _share_work(call: Call, rows: int, width: int, blocks: int) -> tuple[int, int]:
    """The lanes that share each of `rows` by `width` results, and the size of a workgroup."""
    features, tuned = call.features, call.features.tuning.grouped
    lanes, room = features.subgroup_size, features.tuning.packed_matvec.resident_threads * features.compute_units
    while lanes > tuned.fewest_lanes and (rows * width * lanes > room or lanes >= 2 * blocks):
        lanes //= 2

    def busiest_unit(workgroup: int) -> int:
        groups = rows * -(-width * lanes // workgroup)
        return -(-groups // features.compute_units) * workgroup

    return lanes, min((size for size in tuned.workgroups if size <= features.max_workgroup), key=busiest_unit)


def multiply_pairs(call: Call, product: Product, weight: list[Part]) -> None:
    features, tuned = call.features, call.features.tuning.grouped
    paired = bool(call.epilogue and call.epilogue.paired)
    rows, width = product.pairs // product.summed, product.cols // (1 + paired)
    blocks = product.summed * product.depth // BLOCK
    lanes, workgroup = _share_work(call, rows, width, blocks)

    bits = WeightFormat.parse(product.format).bits if product.scales else 8 * product.weight.itemsize
    steps = -(-blocks // (lanes * max(tuned.bits_in_flight // (bits * (1 + paired)), 1)))
    unroll = -(-blocks // (lanes * steps))
    shader, block_bytes = MATVEC if product.scales else MATVEC_FLOAT, _FLOAT_BLOCK_BYTES
    if product.scales and not product.table and features.integer_dot and (call.half or product.x.dtype == "float16"):
        shader, block_bytes = MATVEC_DOT, _INTEGER_BLOCK_BYTES
    room = (features.shared_bytes - _OTHER_SHARED_BYTES - 4 * product.summed) // block_bytes
    unroll = min(unroll, room // lanes)
    staged = lanes * unroll * min(room // (lanes * unroll), -(-blocks // (lanes * unroll)))

    gains, eps = call.norm or (None, 0.0)
    constants = {"LANES": lanes, "UNROLL": unroll, "STAGED": staged, "NORM": call.norm is not None}
    constants |= {"EXPERTS": product.experts, "SUMMED": product.summed}
    call.dispatch(
        shader,
        groups=rows * -(-width * lanes // workgroup),
        workgroup=workgroup,
        reads={
            "x": call.dense(product.x),
            "chosen": call.dense(product.chosen),
            "shares": product.shares and call.dense(product.shares),
            "gains": gains and call.dense(gains.broadcast_to([product.depth])),
        },
        params={"cols": product.cols, "eps": float(eps)},
        constants=constants | ({"LEVELS": 1 << bits} if product.table else {}),
        parts=[*weight, call.store_with_epilogue()],
        fault=choice_fault(product),
    )
