#version 460
#include "vkcore.glsl"

// Every weight looks its level up, which is quickest in shared memory.
CONSTANT uint LEVELS = 1;
shared float levels[LEVELS];
#define table_level(code) levels[code]
#include "matvec_params.glsl"
#include "blocks_dot.glsl"
#include "matvec_loop.glsl"

// The product that matvec_loop.glsl states, for any packed weight, in float32.
void main() {
    // The barrier that follows the staging of x covers these stores too.
    if (HAS_TABLE) for (uint code = local_index(); code < LEVELS; code += WORKGROUP) levels[code] = load_float(table, F32, code);
    multiply();
}
