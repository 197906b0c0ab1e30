// The product of a block of weights with a block of x that lies in shared memory, in float32. Include blocks.glsl
// first, and define STAGED, the number of blocks of x to hold, and PITCH, which is STAGED with any padding.
//   void stage_word(uint block, uint word, vec4 low, vec4 high)
//       stores eight elements of x. The four lanes of a block call it together.
//   Staged load_staged(uint block)
//       reads one block of x back.
//   float block_dot(Staged staged, Block raw)
//       multiplies it by one block of weights.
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
