// Reads x and a packed weight as halves, for the kernels on matrix units. Include matrix_units.glsl and blocks.glsl first.
#include "half_rows.glsl"

// Levels are divided by RANGE and scales multiplied by it. A scale is then as large as the weights are, so it loses
// no more than they do as a half. With offsets, levels are taken from the middle code, to keep both terms small.
const uint RANGE = 1u << (BITS - 1u), CENTRE = HAS_OFFSETS ? RANGE : ZERO;

// The bits of that power of two, for codes at the bottom and for those four bits up. In registers, they let one
// instruction both mask and set. The zero is one that no compiler can see, or it would make them constants again.
uint unknown_zero = (vk_dispatch >> 31) * gl_SubgroupInvocationID;
uvec2 powers = uvec2(vk_pinned((26u - BITS) * 0x4000400u + unknown_zero), vk_pinned((22u - BITS) * 0x4000400u + unknown_zero));

// Converts two codes that lie `shift` bits up in each half of `bits`, with no integer cast. They become the mantissa
// of a power of two, which is then subtracted.
uint weight_pair(uint bits, uint shift, f16vec2 terms) {
    uint exponent = 11u - BITS - shift, mask = (2u * RANGE - 1u) * 0x10001u << shift;
    float16_t base = float16_t(float(1u << exponent) + float(CENTRE) / float(RANGE));
    precise f16vec2 levels = unpackFloat2x16(bits & mask | powers[shift / 4u]) - base;
    return packFloat2x16(HAS_OFFSETS ? fma(levels, terms.xx, terms.yy) : levels * terms.x);
}

uvec4 unpack_b(Block raw, uint eighth) {
    if (HAS_TABLE) {
        vec4 low, high;
        unpack_weights(raw, eighth, low, high);
        return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
    }
    vec2 exact = terms_of(raw, eighth / 2u);
    exact = vec2(exact.x * float(RANGE), HAS_OFFSETS ? exact.y + exact.x * (float(CENTRE) - float(ZERO)) : 0.0);
    f16vec2 terms = unpackFloat2x16(packHalf2x16(exact));
    // Nibbles are converted where they lie, which saves two shifts.
    uvec2 quads = BITS == 4u ? uvec2(raw.first[eighth]) : quads_of(raw, eighth);
    const uint ODD = BITS == 4u ? 4u : 0u;
    return uvec4(
        weight_pair(quads.x, 0u, terms), weight_pair(quads.y, ODD, terms),
        weight_pair(quads.x >> 8, 0u, terms), weight_pair(quads.y >> 8, ODD, terms));
}
