#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t condition; };
CONSTANT int CONDITION_TYPE = BOOL;

// condition: one element of any type. Fails the call if it is zero.
void main() {
    if (thread_index() != 0u) return;
    bool holds = IS_FLOAT(CONDITION_TYPE) ? (floatBitsToUint(load_float(condition, CONDITION_TYPE, 0u)) << 1) != 0u
                                          : load_int(condition, CONDITION_TYPE, 0u) != 0l;
    if (!holds) raise_fault(0);
}
