#version 460
#include "vkcore.glsl"
#include "matvec4_params.glsl"
#include "nibbles.glsl"

shared vec4 quads[8u * PITCH];
struct Staged { vec4 quads[8]; };

void stage_word(uint block, uint word, vec4 low, vec4 high) {
    quads[word * PITCH + block] = low;
    quads[(word + 4u) * PITCH + block] = high;
}

Staged load_staged(uint block) {
    Staged staged;
    [[unroll]] for (uint i = 0u; i < 8u; i++) staged.quads[i] = quads[i * PITCH + block];
    return staged;
}

float block_dot(Staged staged, uvec4 words) {
    vec4 sums = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < 4u; i++) {
        vec4 low, high;
        unpack_levels(words[i], low, high);
        sums = fma(high, staged.quads[i + 4u], fma(low, staged.quads[i], sums));
    }
    return (sums.x + sums.y) + (sums.z + sums.w);
}
#include "matvec4_loop.glsl"

// x: dense [tokens, 32 * BLOCKS]; packed and scales: a 4-bit [cols, 32 * BLOCKS]; bias: [cols] or none.
// y = epilogue(norm(x) @ w.T + bias), all in float32.
void main() { multiply(); }
