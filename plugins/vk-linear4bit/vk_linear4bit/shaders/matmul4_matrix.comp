#version 460
#include "matrix_units.glsl"
#include "matmul4_params.glsl"

struct RawB { uvec4 words; uint scale; };
#define B_SPAN 32u

uvec4 fetch_a(uint batch, uint row, uint k) { return READ_32x4(x, row * (BLOCKS * 4u) + k / 8u); }

RawB fetch_b(uint batch, uint col, uint k) {
    uint block = col * BLOCKS + k / 32u;
    return RawB(READ_32x4(packed, block), READ_16(scales, block / GROUP_BLOCKS));
}

// Converts two nibbles to halves with no integer cast. Setting the lowest four bits of the half 1024 to a nibble gives
// 1024 + nibble, and setting the next four bits of the half 64 gives 64 + nibble. `offset` takes away that base, and 8.
uint unpack_pair_of(uint bits, uint mask, uint unit, float offset, f16vec2 scale) {
    precise f16vec2 levels = unpackFloat2x16((bits & mask) | unit) - float16_t(offset);
    return packFloat2x16(levels * scale);
}

uvec4 unpack_b(RawB raw, uint part) {
    f16vec2 scale = unpackFloat2x16(raw.scale).xx;
    uint word = raw.words[part];
    return uvec4(
        unpack_pair_of(word, 0x000F000Fu, 0x64006400u, 1032.0, scale),
        unpack_pair_of(word, 0x00F000F0u, 0x54005400u, 72.0, scale),
        unpack_pair_of(word >> 8, 0x000F000Fu, 0x64006400u, 1032.0, scale),
        unpack_pair_of(word >> 8, 0x00F000F0u, 0x54005400u, 72.0, scale));
}
#include "tiles_matrix.glsl"

// x: dense halves [rows, depth]; packed and scales: a 4-bit [cols, depth]; bias: [cols] or none.
// y = epilogue(x @ w.T + bias).
void main() { multiply_tile(); }
