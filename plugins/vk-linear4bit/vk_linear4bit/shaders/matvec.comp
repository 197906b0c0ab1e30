#version 460
#include "vkcore.glsl"

// Every weight looks its level up, which is quickest in shared memory.
CONSTANT uint TABLE_SIZE = 1;
shared float shared_table[TABLE_SIZE];
#define table_level(code) shared_table[code]
#include "matvec_params.glsl"
#include "blocks_dot.glsl"
#include "matvec_loop.glsl"

// x: dense [tokens, 32 * BLOCKS]; packed, scales and table: w, of [cols, 32 * BLOCKS]; bias: [cols] or none.
// y = epilogue(norm(x) @ w.T + bias), all in float32.
void main() {
    // The barrier that follows the staging of x covers these stores too.
    if (HAS_TABLE) for (uint i = local_index(); i < TABLE_SIZE; i += WORKGROUP) shared_table[i] = load_float(table, F32, i);
    multiply();
}
