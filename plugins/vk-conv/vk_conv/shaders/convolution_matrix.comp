#version 460
#include "matrix_units.glsl"
#include "implicit_product.glsl"

CONSTANT bool WIDE = true;  // 8 | channels, so that a fetch stays within one position

uvec4 as_halves(vec4 low, vec4 high) {
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

uvec4 fetch_a(uint batch, uint row, uint k) {
    if (!WIDE) return as_halves(load_a(batch, row, k), k + 4u < depth ? load_a(batch, row, k + 4u) : vec4(0.0));
    uint i = x_index(batch, row, k);
    return !POINTWISE && i == NOWHERE ? uvec4(0u) : load_half8(x, X_TYPE, i / 8u);
}

uvec4 fetch_b(uint batch, uint col, uint k) {
    if (!WIDE) return as_halves(load_b(batch, col, k), k + 4u < depth ? load_b(batch, col, k + 4u) : vec4(0.0));
    uint i = weight_index(batch, col, k);
    return PHASE_COUNT > 1u && i == NOWHERE ? uvec4(0u) : load_half8(weight, WEIGHT_TYPE, i / 8u);
}
#include "tiles_matrix.glsl"

// As convolution.comp, with x and the weight rounded to halves.
void main() {
    measure();
    multiply_tile();
}
