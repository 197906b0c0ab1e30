#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t info; uint count; };
CONSTANT int INFO_TYPE = I32;

// info: dense integers [count]. Raises a fault with one that is not zero.
void main() {
    if (thread_index() >= count) return;
    int64_t code = load_int(info, INFO_TYPE, thread_index());
    if (code != 0l) raise_fault(code);
}
