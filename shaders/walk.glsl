// Steps through strided tensors of one shape. Python's side is `walk(tensors)`; the push constant is `uint64_t walk`.
#ifndef WALK_GLSL
#define WALK_GLSL
CONSTANT uint WALK_RANK = 0;
CONSTANT uint WALK_DENSE = 0;  // a bit for each tensor whose offset is the index itself
CONSTANT uint WALK_FIXED = 0;  // a bit for each tensor that is one broadcast element

// The offset, in tensor number `tensor`, of the i-th element in row-major order.
#define walk_offset(tensor, i) vk_walk_offset(walk, tensor, i)

uint vk_walk_offset(uint64_t table, uint tensor, uint i) {
    if (((WALK_FIXED >> tensor) & 1u) != 0u) return 0u;
    if (((WALK_DENSE >> tensor) & 1u) != 0u) return i;
    uint offset = 0u;
    [[unroll]] for (uint axis = 0u; axis < WALK_RANK; axis++) {
        uint size = AT_32(table, axis);
        uint outer = axis + 1u < WALK_RANK ? i / size : 0u;
        offset += (i - outer * size) * AT_32(table, (tensor + 1u) * WALK_RANK + axis);
        i = outer;
    }
    return offset;
}
#endif
