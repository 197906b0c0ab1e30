#version 460
#define FLOAT_WEIGHT
#include "vkcore.glsl"
#include "grouped.glsl"

vec4 load_a(uint batch, uint row, uint k) { return read_float4(x, X_TYPE, locate_a(batch, row) * (8u * BLOCKS) + k / 4u); }
vec4 load_b(uint batch, uint col, uint k) { return read_float4(packed, PACKED_TYPE, locate_b(batch, col) * (8u * BLOCKS) + k / 4u); }
#include "tiles.glsl"

// The product that grouped.glsl states, for a float weight, in float32.
void main() { multiply_group(); }
