#version 460
#include "vkcore.glsl"
#include "reduce.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t a; uint64_t b; uint64_t y; uint64_t walk; uint width; };
CONSTANT int A_TYPE = F32;
CONSTANT int B_TYPE = F32;
CONSTANT int Y_TYPE = F32;

// a, b: floats [rows, width], with any strides. y: dense floats [rows]. y = sum((a - b)^2). One workgroup a row.
void main() {
    uint row = group_index();
    float own = 0.0;
    for (uint col = gl_LocalInvocationID.x; col < width; col += WORKGROUP) {
        uint i = row * width + col;
        float difference = load_float(a, A_TYPE, walk_offset(0u, i)) - load_float(b, B_TYPE, walk_offset(1u, i));
        own += difference * difference;
    }
    if (loops_were_cut()) raise_fault(width);
    float total = group_sum(own);
    if (gl_LocalInvocationID.x == 0u) store_float(y, Y_TYPE, row, total);
}
