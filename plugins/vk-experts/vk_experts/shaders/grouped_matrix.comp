#version 460
#include "matrix_units.glsl"
#include "grouped.glsl"

#define RawB Block
#define B_SPAN 32u
Block fetch_b(uint batch, uint line, uint k) { return fetch_block(line, k / 32u); }
#include "tiles_matrix.glsl"

// The product that grouped.glsl states, for halves x and a packed weight.
void main() { multiply_group(); }
