#version 460
#define FLOAT_WEIGHT
#include "matrix_units.glsl"
#include "grouped.glsl"

uvec4 fetch_b(uint batch, uint line, uint k) { return READ_32x4(packed, line * (4u * BLOCKS) + k / 8u); }
#include "tiles_matrix.glsl"

// The product that grouped.glsl states, for halves x and a weight of halves.
void main() { multiply_group(); }
