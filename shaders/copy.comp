#version 460
#include "vkcore.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint64_t walk; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT bool GUARDED = false;
CONSTANT bool WIDE = false;  // If true, `count` and `walk` take 16 bytes as one element, which is copied as it is.

// x, y: `count` elements of one shape, with any strides and types. y = x.
void main() {
    uint i = thread_index();
    if (i >= count || (GUARDED && has_fault())) return;
    if (WIDE) AT_32x4(y, walk_offset(1, i)) = AT_32x4(x, walk_offset(0, i));
    else copy_element(x, X_TYPE, walk_offset(0, i), y, Y_TYPE, walk_offset(1, i));
}
