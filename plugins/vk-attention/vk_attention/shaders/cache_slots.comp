#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t positions; uint64_t slots; uint count; uint capacity; };
CONSTANT int POSITIONS_TYPE = I64;

// positions: dense integers [count], negative ones counting from the end; slots: int32 [count], all below `capacity`.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    int64_t position = load_int(positions, POSITIONS_TYPE, i);
    int64_t slot = position < 0l ? position + int64_t(capacity) : position;
    if (slot < 0l || slot >= int64_t(capacity)) {
        raise_fault(position);
        slot = 0l;
    }
    AT_32(slots, i) = uint(slot);
}
