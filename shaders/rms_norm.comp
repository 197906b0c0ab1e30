#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t weight; uint64_t y; uint width; float eps; };
CONSTANT int X_TYPE = F32;
CONSTANT int WEIGHT_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT bool IS_LONG = false;

// x, y: dense floats [rows, width]; weight: [width], or none. y = x / sqrt(mean(x^2) + eps) * weight.
// One workgroup a row.
void main() {
    uint first = group_index() * width, t = gl_LocalInvocationID.x;
    uint quads = width % 4u == 0u ? width / 4u : 0u;
    float squares = 0.0;
    for (uint i = t; i < quads; i += WORKGROUP) {
        vec4 v = load_float4(x, X_TYPE, first / 4u + i);
        squares += dot(v, v);
    }
    for (uint i = 4u * quads + t; i < width; i += WORKGROUP) {
        float v = load_float(x, X_TYPE, first + i);
        squares += v * v;
    }
    float scale = safe_rsqrt(group_sum(squares) / float(width) + eps);
    for (uint i = t; i < quads; i += WORKGROUP) {
        vec4 factor = WEIGHT_TYPE == NONE ? vec4(1.0) : load_float4(weight, WEIGHT_TYPE, i);
        store_float4(y, Y_TYPE, first / 4u + i, load_float4(x, X_TYPE, first / 4u + i) * scale * factor);
    }
    for (uint i = 4u * quads + t; i < width; i += WORKGROUP) {
        float factor = WEIGHT_TYPE == NONE ? 1.0 : load_float(weight, WEIGHT_TYPE, i);
        store_float(y, Y_TYPE, first + i, load_float(x, X_TYPE, first + i) * scale * factor);
    }
    if (IS_LONG && loops_were_cut()) raise_fault(width);
}
