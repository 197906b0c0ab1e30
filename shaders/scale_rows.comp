#version 460
#include "vkcore.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint width; uint pitch; };
CONSTANT int X_TYPE = F32;

// Elements 4i to 4i + 3 of this workgroup's row, and zeros past its end.
vec4 load_quad(uint i) {
    uint first = group_index() * width;
    if (width % 4u == 0u) return load_float4(x, X_TYPE, first / 4u + i);
    vec4 values = vec4(0.0);
    [[unroll]] for (uint j = 0u; j < 4u; j++) if (4u * i + j < width) values[j] = load_float(x, X_TYPE, first + 4u * i + j);
    return values;
}

// x: dense floats [rows, width]; y: halves [rows, pitch], where pitch is a multiple of 8 and at least width + 8.
// A row of y is that of x divided by a power of two, which is stored as a float32 in the row's last four bytes.
// One workgroup a row.
void main() {
    uint quads = (width + 3u) / 4u, exponent = 0u;
    for (uint i = gl_LocalInvocationID.x; i < quads; i += WORKGROUP) {
        uvec4 exponents = floatBitsToUint(load_quad(i)) >> 23 & 255u;
        exponent = max(exponent, max(max(exponents.x, exponents.y), max(exponents.z, exponents.w)));
    }
    // The largest element comes to lie between 2^14 and 2^15. Infinities and NaN stay what they are.
    exponent = max(uint(group_max(float(exponent))), 15u) - 14u;
    float inverse = uintBitsToFloat((254u - exponent) << 23);
    for (uint i = gl_LocalInvocationID.x; i < quads; i += WORKGROUP) {
        vec4 values = load_quad(i) * inverse;
        AT_32x2(y, group_index() * (pitch / 4u) + i) = uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
    }
    if (gl_LocalInvocationID.x == 0u) AT_32(y, (group_index() + 1u) * (pitch / 2u) - 1u) = exponent << 23;
}
