#version 460
#include "matrix_units.glsl"
#include "matmul_params.glsl"
#include "tiles_direct.glsl"

// x: dense halves [rows, depth]; packed, scales and table: w, of [cols, depth]; bias: [cols] or none.
// y = epilogue(x @ w.T + bias).
void main() { multiply_tile(); }
