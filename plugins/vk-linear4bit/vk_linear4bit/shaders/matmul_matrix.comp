#version 460
#include "matrix_units.glsl"
#include "matmul_params.glsl"

#define RawB Block
#define B_SPAN 32u
Block fetch_b(uint batch, uint col, uint k) { return fetch_block(col, k / 32u); }
#include "tiles_matrix.glsl"

// x: dense halves [rows, depth]; packed, scales and table: w, of [cols, depth]; bias: [cols] or none.
// y = epilogue(x @ w.T + bias).
void main() { multiply_tile(); }
