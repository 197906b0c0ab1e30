#version 460
#include "vkcore.glsl"
#include "matmul_params.glsl"

vec4 load_a(uint batch, uint row, uint k) { return load_float4(x, X_TYPE, row * (BLOCKS * 8u) + k / 4u); }

vec4 load_b(uint batch, uint col, uint k) {
    vec4 low, high;
    unpack_weights(fetch_block(col, k / 32u), k / 8u % 4u, low, high);
    return (k & 4u) == 0u ? low : high;
}
#include "tiles.glsl"

// x: dense [rows, depth]; packed, scales and table: w, of [cols, depth]; bias: [cols] or none. y = epilogue(x @ w.T + bias).
void main() { multiply_tile(); }
