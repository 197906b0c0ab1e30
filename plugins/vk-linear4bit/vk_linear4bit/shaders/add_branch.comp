#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "readonly.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t branch; uint64_t residual; uint64_t gains; uint64_t total; uint64_t y; uint quads; float eps;
};
CONSTANT int Y_TYPE = NONE;
CONSTANT uint HELD = 1;  // A thread keeps this many groups of four elements in registers.

float inverse_rms(vec4 values[HELD]) {
    float squares = 0.0;
    [[unroll]] for (uint i = 0u; i < HELD; i++)
        if (gl_LocalInvocationID.x + i * WORKGROUP < quads) squares += dot(values[i], values[i]);
    return safe_rsqrt(group_sum(squares) / float(4u * quads) + eps);
}

// branch, residual, total: dense float32 [rows, 4 * quads]; y: the same, of any float type, or none.
// gains: float32 [2, 4 * quads], or one row if there is no y.
// total = residual + norm(branch) * gains[0], and y = norm(total) * gains[1]. One workgroup a row.
void main() {
    uint t = gl_LocalInvocationID.x, first = group_index() * quads;
    vec4 values[HELD], residuals[HELD], first_gains[HELD], second_gains[HELD];
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        uint quad = min(t + i * WORKGROUP, quads - 1u);
        values[i] = read_float4(branch, F32, first + quad);
        residuals[i] = read_float4(residual, F32, first + quad);
        first_gains[i] = read_float4(gains, F32, quad);
        if (Y_TYPE != NONE) second_gains[i] = read_float4(gains, F32, quads + quad);
    }
    float scale = inverse_rms(values);
    [[unroll]] for (uint i = 0u; i < HELD; i++) {
        values[i] = residuals[i] + values[i] * scale * first_gains[i];
        if (t + i * WORKGROUP < quads) store_float4(total, F32, first + t + i * WORKGROUP, values[i]);
    }
    if (Y_TYPE == NONE) return;
    scale = inverse_rms(values);
    [[unroll]] for (uint i = 0u; i < HELD; i++)
        if (t + i * WORKGROUP < quads) store_float4(y, Y_TYPE, first + t + i * WORKGROUP, values[i] * scale * second_gains[i]);
}
