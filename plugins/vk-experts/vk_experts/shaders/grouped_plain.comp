#version 460
#include "vkcore.glsl"
#include "grouped.glsl"

vec4 load_a(uint batch, uint row, uint k) { return read_float4(x, X_TYPE, locate_a(batch, row) * (8u * BLOCKS) + k / 4u); }

vec4 load_b(uint batch, uint col, uint k) {
    vec4 quads[2];
    unpack_weights(fetch_block(locate_b(batch, col), k / 32u), k / 8u % 4u, quads[0], quads[1]);
    return (k & 4u) == 0u ? quads[0] : quads[1];
}
#include "tiles.glsl"

// The product that grouped.glsl states, for a packed weight, in float32.
void main() { multiply_group(); }
