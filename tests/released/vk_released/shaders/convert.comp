#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = F32;

// x, y: dense [count], of any types. y = x. An element above 100 raises a fault.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    if (load_float(x, X_TYPE, i) > 100.0) raise_fault(i);
    copy_element(x, X_TYPE, i, y, Y_TYPE, i);
}
