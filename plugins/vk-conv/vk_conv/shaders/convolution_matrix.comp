#version 460
#include "matrix_units.glsl"
#include "implicit_product.glsl"

CONSTANT bool WIDE = true;  // True if 8 divides the channels, so that a load of eight stays within one position.

// Data that is already float16 is passed on untouched, so nothing waits for the load until it goes to shared memory.
uvec2 four_halves(uint64_t base, int type, uint i) {
    if (i == NOWHERE) return uvec2(0u);
    if (type == F16) return AT_32x2(base, i / 4u);
    vec4 values = load_float4(base, type, i / 4u);
    return uvec2(packHalf2x16(values.xy), packHalf2x16(values.zw));
}

uvec4 fetch_a(uint batch, uint row, uint k) {
    uint i = x_index(batch, row, k);
    if (WIDE) return !POINTWISE && i == NOWHERE ? uvec4(0u) : load_half8(x, X_TYPE, i / 8u);
    uint next = k + 4u < depth ? x_index(batch, row, k + 4u) : NOWHERE;
    return uvec4(four_halves(x, X_TYPE, i), four_halves(x, X_TYPE, next));
}

uvec4 fetch_b(uint batch, uint col, uint k) {
    uint i = weight_index(batch, col, k);
    if (WIDE) return PHASE_COUNT > 1u && i == NOWHERE ? uvec4(0u) : load_half8(weight, WEIGHT_TYPE, i / 8u);
    uint next = k + 4u < depth ? weight_index(batch, col, k + 4u) : NOWHERE;
    return uvec4(four_halves(weight, WEIGHT_TYPE, i), four_halves(weight, WEIGHT_TYPE, next));
}
#include "tiles_matrix.glsl"

// The convolution of convolution.comp, on matrix units, with x and the weight rounded to float16.
void main() {
    measure();
    multiply_tile();
}
