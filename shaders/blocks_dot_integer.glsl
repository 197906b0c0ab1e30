// The functions of blocks_dot.glsl on integer dot products, for a weight with no table. Enable
// GL_EXT_integer_dot_product first.
// x is held as 16-bit integers with a scale for each block, split into high and low bytes for 8-bit dot products.
// That is finer than float16, and cannot overflow.
shared uvec4 bytes[4u * PITCH];
// Each block's scale, and the sum of its integers. If the weights have two runs in a block, each half has its own.
shared vec2 block_facts[TWO_RUNS ? 2u * STAGED : STAGED];
struct Staged { uvec4 bytes[4]; vec2 facts[2]; };

// Returns the low bytes and the high bytes of four 16-bit integers, each in the order a.x, a.y, b.x, b.y.
uvec2 split_bytes(uvec2 a, uvec2 b) {
    uint first = (a.x & 0xFFFFu) | (b.x << 16), second = (a.y & 0xFFFFu) | (b.y << 16);
    return uvec2((first & 0x00FF00FFu) | ((second << 8) & 0xFF00FF00u), ((first >> 8) & 0x00FF00FFu) | (second & 0xFF00FF00u));
}

void stage_word(uint block, uint word, vec4 low, vec4 high) {
    // The magnitudes are compared as bits, so that NaN is the largest and reaches the result.
    uvec4 sizes = max(floatBitsToUint(low) & 0x7FFFFFFFu, floatBitsToUint(high) & 0x7FFFFFFFu);
    uint largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 0x0E000000u);
    largest = max(largest, subgroupShuffleXor(largest, 1u));
    largest = max(largest, subgroupShuffleXor(largest, 2u));
    float scale = uintBitsToFloat(largest) * (1.0 / 32760.0), inverse = 1.0 / scale;
    // Adding 1.5 * 2^23 leaves the rounded integer in the low bits.
    uvec4 a = floatBitsToUint(fma(low, vec4(inverse), vec4(12582912.0)));
    uvec4 b = floatBitsToUint(fma(high, vec4(inverse), vec4(12582912.0)));
    bytes[word * PITCH + block] = uvec4(split_bytes(uvec2(a.x, b.x), uvec2(a.y, b.y)), split_bytes(uvec2(a.z, b.z), uvec2(a.w, b.w)));
    uvec4 both = a + b;
    int sum = int(both.x + both.y + both.z + both.w - 8u * 0x4B400000u);
    sum += subgroupShuffleXor(sum, 1u);
    if (!TWO_RUNS) sum += subgroupShuffleXor(sum, 2u);
    if (word == 0u || TWO_RUNS && word == 2u) block_facts[word / 2u * STAGED + block] = vec2(scale, float(sum));
}

Staged load_staged(uint block) {
    Staged staged;
    [[unroll]] for (uint i = 0u; i < 4u; i++) staged.bytes[i] = bytes[i * PITCH + block];
    staged.facts[0] = block_facts[block];
    staged.facts[1] = block_facts[TWO_RUNS ? STAGED + block : block];
    return staged;
}

// A code below 128 is the same when read as signed, and more devices accelerate products of equal signedness.
int signed_dot(uint codes, uint bytes) {
    return BITS == 8u ? dotPacked4x8EXT(int(bytes), codes) : dotPacked4x8EXT(int(codes), int(bytes));
}

float block_dot(Staged staged, Block raw) {
    const uint EIGHTHS = TWO_RUNS ? 2u : 4u;
    float total = 0.0;
    [[unroll]] for (uint first = 0u; first < 4u; first += EIGHTHS) {
        uint low = 0u;
        int high = 0;
        [[unroll]] for (uint i = first; i < first + EIGHTHS; i++) {
            uvec2 quads = quads_of(raw, i);
            low += dotPacked4x8EXT(quads.x, staged.bytes[i].x);
            low += dotPacked4x8EXT(quads.y, staged.bytes[i].z);
            high += signed_dot(quads.x, staged.bytes[i].y);
            high += signed_dot(quads.y, staged.bytes[i].w);
        }
        vec2 terms = terms_of(raw, first / 2u), facts = staged.facts[first / 2u];
        float products = float(high * 256 + int(low));
        if (ZERO != 0u) products = fma(facts.y, -float(ZERO), products);
        float run = products * facts.x * terms.x;
        if (HAS_OFFSETS) run += facts.y * facts.x * terms.y;
        total = first == 0u ? run : total + run;
    }
    return total;
}
