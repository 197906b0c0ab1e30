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

// The usual convolution reads x at a fixed distance from where its window starts. A row's line is then the index of that
// start, in eights, and a bit for each kernel position that lies inside the input. Otherwise it is just the row.
const uint TAP_COUNT = KERNEL_0 * KERNEL_1 * KERNEL_2;
const bool IS_USUAL = (WIDE ? TRANSPOSED ? 0u : 32u : 0u) >= TAP_COUNT;
#define TILE_LINE uvec2

uvec2 locate_a(uint batch, uint row) {
    if (!IS_USUAL) return uvec2(row, 0u);
    uint group = GROUPS == 1u ? 0u : batch;
    if (POINTWISE) return uvec2(vk_pinned((row * GROUPS + group) * (channels / 8u)), 1u);
    uvec4 at = position_of(batch, row);
    uvec3 start = at.xyz * STRIDE - PADDING;  // It wraps round if it is negative, and so does the index.
    uint inside = 0u, pixel = at.w * volume(INPUT_SIZE) + flat_index(start, INPUT_SIZE);
    [[unroll]] for (uint tap = 0u; tap < TAP_COUNT; tap++)
        inside |= uint(all(lessThan(start + unflatten_fixed(tap, KERNEL) * DILATION, INPUT_SIZE))) << tap;
    return uvec2(vk_pinned((pixel * GROUPS + group) * (channels / 8u)), vk_pinned(inside));
}

uvec2 locate_b(uint batch, uint col) { return uvec2(IS_USUAL ? vk_pinned(weight_index(batch, col, 0u) / 8u) : col, 0u); }

uvec4 fetch_a(uint batch, uvec2 line, uint k) {
    if (IS_USUAL && POINTWISE) return load_half8(x, X_TYPE, line.x + k / 8u);
    if (IS_USUAL) {
        uvec2 split = divide(k, channels, channels_inverse);
        uint distance = flat_index(unflatten_fixed(split.x, KERNEL) * DILATION, INPUT_SIZE) * GROUPS * (channels / 8u) + split.y / 8u;
        return (line.y & 1u << split.x) == 0u ? uvec4(0u) : load_half8(x, X_TYPE, line.x + distance);
    }
    uint i = x_index(batch, line.x, k);
    if (WIDE) return !POINTWISE && i == NOWHERE ? uvec4(0u) : load_half8(x, X_TYPE, i / 8u);
    uint next = k + 4u < depth ? x_index(batch, line.x, k + 4u) : NOWHERE;
    return uvec4(four_halves(x, X_TYPE, i), four_halves(x, X_TYPE, next));
}

uvec4 fetch_b(uint batch, uvec2 line, uint k) {
    if (IS_USUAL) return load_half8(weight, WEIGHT_TYPE, line.x + k / 8u);
    uint i = weight_index(batch, line.x, k);
    if (WIDE) return PHASE_COUNT > 1u && i == NOWHERE ? uvec4(0u) : load_half8(weight, WEIGHT_TYPE, i / 8u);
    uint next = k + 4u < depth ? weight_index(batch, line.x, k + 4u) : NOWHERE;
    return uvec4(four_halves(weight, WEIGHT_TYPE, i), four_halves(weight, WEIGHT_TYPE, next));
}
#include "tiles_matrix.glsl"

// The convolution of convolution.comp, on matrix units, with x and the weight rounded to float16.
void main() {
    measure();
    multiply_tile();
}
