#version 460
#include "vkcore.glsl"
#include "matmul4_params.glsl"
#include "nibbles.glsl"

vec4 load_a(uint batch, uint row, uint k) { return load_float4(x, X_TYPE, row * (BLOCKS * 8u) + k / 4u); }

vec4 load_b(uint batch, uint col, uint k) {
    vec4 low, high;
    unpack_levels(AT_32(packed, col * (BLOCKS * 4u) + k / 8u), low, high);
    return ((k & 4u) == 0u ? low : high) * load_float(scales, F16, (col * BLOCKS + k / 32u) / GROUP_BLOCKS);
}
#include "tiles.glsl"

// x: dense [rows, depth]; packed and scales: a 4-bit [cols, depth]; bias: [cols] or none. y = epilogue(x @ w.T + bias).
void main() { multiply_tile(); }
