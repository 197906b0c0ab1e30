#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t positions; uint64_t slots; uint count; uint capacity; };
CONSTANT int POSITIONS_TYPE = I64;

shared uint is_unordered;

int64_t slot_of(uint i) {
    int64_t position = load_int(positions, POSITIONS_TYPE, i);
    return position < 0l ? position + int64_t(capacity) : position;
}

// Turns positions into the rows of a cache to write, and raises a fault for one that is out of range.
// positions: dense integers [count], where negative ones count from the end; slots: int32 [count].
// A position that appears again later gets the slot `capacity`, which is never written. So the last one wins.
void main() {
    if (gl_LocalInvocationID.x == 0u) is_unordered = 0u;
    barrier();
    for (uint j = gl_LocalInvocationID.x + 1u; j < count; j += WORKGROUP) {
        if (slot_of(j) < slot_of(j - 1u)) atomicOr(is_unordered, 1u);
    }
    barrier();
    uint i = thread_index();
    if (i >= count) return;
    int64_t slot = slot_of(i);
    if (slot < 0l || slot >= int64_t(capacity)) {
        raise_fault(load_int(positions, POSITIONS_TYPE, i));
        slot = 0l;
    }
    bool is_replaced = false;
    // If the slots never decrease, as in a padded chunk, only the next row can have the same slot.
    uint end = is_unordered != 0u ? count : min(i + 2u, count);
    for (uint j = i + 1u; j < end; j++) is_replaced = is_replaced || slot_of(j) == slot;
    AT_32(slots, i) = is_replaced ? capacity : uint(slot);
}
