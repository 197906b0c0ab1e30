#version 460
#extension GL_EXT_integer_dot_product : require
#include "vkcore.glsl"
#include "matvec4_params.glsl"

// x is held as 16-bit integers with a scale for each block, split into high and low bytes for 8-bit dot products.
// That is finer than float16, and cannot overflow.
shared uvec4 bytes[4u * PITCH];
shared vec2 block_facts[STAGED];  // Each block's scale, and -8 times the sum of its integers.
struct Staged { uvec4 bytes[4]; vec2 facts; };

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
    sum += subgroupShuffleXor(sum, 2u);
    if (word == 0u) block_facts[block] = vec2(scale, float(-8 * sum));
}

Staged load_staged(uint block) {
    Staged staged;
    [[unroll]] for (uint i = 0u; i < 4u; i++) staged.bytes[i] = bytes[i * PITCH + block];
    staged.facts = block_facts[block];
    return staged;
}

float block_dot(Staged staged, uvec4 words) {
    uint low = 0u;
    int high = 0;
    [[unroll]] for (uint i = 0u; i < 4u; i++) {
        uint even = words[i] & 0x0F0F0F0Fu, odd = (words[i] >> 4) & 0x0F0F0F0Fu;
        low += dotPacked4x8EXT(even, staged.bytes[i].x);
        low += dotPacked4x8EXT(odd, staged.bytes[i].z);
        high += dotPacked4x8EXT(int(even), int(staged.bytes[i].y));
        high += dotPacked4x8EXT(int(odd), int(staged.bytes[i].w));
    }
    return (float(high * 256 + int(low)) + staged.facts.y) * staged.facts.x;
}
#include "matvec4_loop.glsl"

// x: dense [tokens, 32 * BLOCKS]; packed and scales: a 4-bit [cols, 32 * BLOCKS]; bias: [cols] or none.
// y = epilogue(norm(x) @ w.T + bias).
void main() { multiply(); }
