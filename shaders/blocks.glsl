// Reads a packed weight, 32 weights at a time. docs/packed-weights.md describes the layout.
// Python's side is `packed_part`. Include this after push constants named packed, scales and table.
#include "readonly.glsl"

CONSTANT uint BITS = 4;
CONSTANT uint ZERO = 8;
CONSTANT uint GROUP_SIZE = 32;
CONSTANT uint FACTOR_SIZE = 0;
CONSTANT bool HAS_OFFSETS = false;
CONSTANT int SCALE_KIND = F16;
CONSTANT int TABLE_TYPE = NONE;
CONSTANT uint BLOCKS = 1;  // A row of the weight has this many blocks.
CONSTANT uint CODE_BYTES = 16;  // The length of a row of `packed`.
CONSTANT uint SCALE_BYTES = 2;  // The length of a row of `scales`.
CONSTANT uint GROUP_BYTES = 2;  // Where the factors start in that row.

const bool HAS_TABLE = TABLE_TYPE != NONE;
const bool TWO_RUNS = GROUP_SIZE == 16u || FACTOR_SIZE == 16u;  // Each half of a block has its own scale.
const uint TERMS = HAS_OFFSETS ? 2u : 1u;

// Narrow numbers are loaded with their sign, and the upper bits are then ignored. NVIDIA's driver makes an unsigned load
// from a signed one and a mask, and that mask would wait for the load.
layout(buffer_reference, buffer_reference_align = 1) readonly restrict buffer SignedByteRef { int8_t v; };
layout(buffer_reference, buffer_reference_align = 2) readonly restrict buffer SignedShortRef { int16_t v; };
#define LOW_8(base, i) uint(int(SignedByteRef((base) + uint64_t(i)).v))
#define LOW_16(base, i) uint(int(SignedShortRef((base) + uint64_t(i) * 2ul).v))

// A block as it was loaded. Nothing is computed from it yet, so that a kernel can load ahead without waiting.
struct Block { uvec4 first; uvec4 rest; uvec4 floats; uint factors; };

// Which of the entries that each serve `size` weights serves this block. Two that serve 16 count as one.
uint entry_of(uint block, uint size) { return block / max(size / 32u, 1u); }

Block fetch_block(uint row, uint block) {
    Block raw = Block(READ_32x4(packed, row * (CODE_BYTES / 16u) + block), uvec4(0u), uvec4(0u), 0u);
    uint64_t rest = packed + 16ul * BLOCKS;
    if (BITS == 5u) raw.rest.x = READ_32(rest, row * (CODE_BYTES / 4u) + block);
    if (BITS == 6u) raw.rest.xy = READ_32x2(rest, row * (CODE_BYTES / 8u) + block);
    if (BITS == 8u) raw.rest = READ_32x4(rest, row * (CODE_BYTES / 16u) + block);

    const uint WORDS = SIZE_OF(SCALE_KIND) * TERMS * (GROUP_SIZE == 16u ? 2u : 1u) / 4u;
    uint group = entry_of(block, GROUP_SIZE);
    if (WORDS == 0u) raw.floats.x = LOW_16(scales, row * (SCALE_BYTES / 2u) + group);
    [[unroll]] for (uint i = 0u; i < 4u; i++)
        if (i < WORDS) raw.floats[i] = READ_32(scales, row * (SCALE_BYTES / 4u) + group * WORDS + i);

    const uint FACTORS = FACTOR_SIZE == 0u ? 0u : FACTOR_SIZE == 16u ? 2u * TERMS : TERMS;
    uint run = entry_of(block, FACTOR_SIZE);
    if (FACTORS == 1u) raw.factors = LOW_8(scales + GROUP_BYTES, row * SCALE_BYTES + run);
    if (FACTORS == 2u) raw.factors = LOW_16(scales + GROUP_BYTES, row * (SCALE_BYTES / 2u) + run);
    if (FACTORS == 4u) raw.factors = READ_32(scales + GROUP_BYTES, row * (SCALE_BYTES / 4u) + run);
    return raw;
}

// The scale and the offset of weights 16 * part to 16 * part + 15.
vec2 terms_of(Block raw, uint part) {
    vec2 terms = vec2(0.0);
    [[unroll]] for (uint i = 0u; i < TERMS; i++) {
        uint at = (GROUP_SIZE == 16u ? part * TERMS : 0u) + i, factor = (FACTOR_SIZE == 16u ? part * TERMS : 0u) + i;
        terms[i] = SCALE_KIND == F32 ? uintBitsToFloat(raw.floats[at]) : unpack_pair(SCALE_KIND, raw.floats[at / 2u])[at % 2u];
        if (FACTOR_SIZE != 0u) terms[i] *= float(bitfieldExtract(int(raw.factors), int(8u * factor), 8));
    }
    return terms;
}

// The codes of weights 8 * eighth to 8 * eighth + 7, one in each byte, in the order 0, 4, 1, 5 and 2, 6, 3, 7.
uvec2 quads_of(Block raw, uint eighth) {
    if (BITS == 8u) return eighth == 0u ? raw.first.xy : eighth == 1u ? raw.first.zw : eighth == 2u ? raw.rest.xy : raw.rest.zw;
    uvec2 quads = uvec2(raw.first[eighth], raw.first[eighth] >> 4) & 0x0F0F0F0Fu;
    if (BITS > 4u) [[unroll]] for (uint i = 0u; i < 2u; i++) {
        uint bit = (2u * eighth + i) * (BITS - 4u), high = raw.rest[bit / 8u], from = bit % 8u;
        quads[i] |= (from > 4u ? high >> (from - 4u) : high << (4u - from)) & (BITS == 5u ? 0x10101010u : 0x30303030u);
    }
    return quads;
}

#ifndef table_level
#define table_level(code) uintBitsToFloat(READ_32(table, code))
#endif

// Each byte is put into the mantissa of a power of two, which is then subtracted. That avoids an integer cast.
vec4 levels_of_quad(uint quad) {
    if (HAS_TABLE)
        return vec4(table_level(quad & 255u), table_level(quad >> 8 & 255u), table_level(quad >> 16 & 255u), table_level(quad >> 24));
    uvec4 bytes = uvec2(quad, quad >> 16).xxyy & uvec2(0xFFu, 0xFF00u).xyxy;
    precise vec4 levels = uintBitsToFloat(bytes | uvec2(0x4B000000u, 0x47000000u).xyxy) - (vec2(8388608.0, 32768.0).xyxy + float(ZERO));
    return levels;
}

// The levels of weights 8 * eighth to 8 * eighth + 7, in order.
void unpack_levels(Block raw, uint eighth, out vec4 low, out vec4 high) {
    uvec2 quads = quads_of(raw, eighth);
    vec4 even = levels_of_quad(quads.x), odd = levels_of_quad(quads.y);
    low = vec4(even.xz, odd.xz);
    high = vec4(even.yw, odd.yw);
}

// The same weights themselves.
void unpack_weights(Block raw, uint eighth, out vec4 low, out vec4 high) {
    unpack_levels(raw, eighth, low, high);
    vec2 terms = terms_of(raw, eighth / 2u);
    low = HAS_OFFSETS ? low * terms.x + terms.y : low * terms.x;
    high = HAS_OFFSETS ? high * terms.x + terms.y : high * terms.x;
}
