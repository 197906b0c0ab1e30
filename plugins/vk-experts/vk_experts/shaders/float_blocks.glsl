// Reads a float matrix through the functions of blocks.glsl, as a weight whose scales are all 1.
// Include this after a push constant named packed, which is the matrix.
#include "readonly.glsl"
CONSTANT int PACKED_TYPE = F32;
CONSTANT uint BLOCKS = 1;  // A row has this many blocks of 32 weights.
const bool HAS_OFFSETS = false, TWO_RUNS = false;

struct Block { uvec4 words[8]; };

Block fetch_block(uint row, uint block) {
    const uint LOADS = 2u * SIZE_OF(PACKED_TYPE);
    Block raw;
    [[unroll]] for (uint i = 0u; i < 8u; i++) raw.words[i] = i < LOADS ? READ_32x4(packed, (row * BLOCKS + block) * LOADS + i) : uvec4(0u);
    return raw;
}

vec2 terms_of(Block raw, uint part) { return vec2(1.0, 0.0); }

void unpack_levels(Block raw, uint eighth, out vec4 low, out vec4 high) {
    if (PACKED_TYPE == F32) {
        low = uintBitsToFloat(raw.words[2u * eighth]);
        high = uintBitsToFloat(raw.words[2u * eighth + 1u]);
    } else {
        uvec4 bits = raw.words[eighth];
        low = vec4(unpack_pair(PACKED_TYPE, bits.x), unpack_pair(PACKED_TYPE, bits.y));
        high = vec4(unpack_pair(PACKED_TYPE, bits.z), unpack_pair(PACKED_TYPE, bits.w));
    }
}
