#version 460
#include "vkcore.glsl"

// Every weight looks its level up, which is quickest in shared memory.
CONSTANT uint TABLE_SIZE = 1;
shared float shared_table[TABLE_SIZE];
#define table_level(code) shared_table[code]
#include "matvec_params.glsl"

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

float block_dot(Staged staged, Block raw) {
    const uint EIGHTHS = TWO_RUNS ? 2u : 4u;
    float total = 0.0;
    [[unroll]] for (uint first = 0u; first < 4u; first += EIGHTHS) {
        vec4 products = vec4(0.0), inputs = vec4(0.0);
        [[unroll]] for (uint i = first; i < first + EIGHTHS; i++) {
            vec4 low, high;
            unpack_levels(raw, i, low, high);
            products = fma(high, staged.quads[i + 4u], fma(low, staged.quads[i], products));
            inputs += staged.quads[i] + staged.quads[i + 4u];
        }
        vec2 terms = terms_of(raw, first / 2u);
        total += ((products.x + products.y) + (products.z + products.w)) * terms.x;
        if (HAS_OFFSETS) total += ((inputs.x + inputs.y) + (inputs.z + inputs.w)) * terms.y;
    }
    return total;
}
#include "matvec_loop.glsl"

// x: dense [tokens, 32 * BLOCKS]; packed, scales and table: w, of [cols, 32 * BLOCKS]; bias: [cols] or none.
// y = epilogue(norm(x) @ w.T + bias), all in float32.
void main() {
    // The barrier that follows the staging of x covers these stores too.
    if (HAS_TABLE) for (uint i = local_index(); i < TABLE_SIZE; i += WORKGROUP) shared_table[i] = load_float(table, F32, i);
    multiply();
}
