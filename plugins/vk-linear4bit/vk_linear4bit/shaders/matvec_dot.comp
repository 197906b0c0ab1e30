#version 460
#extension GL_EXT_integer_dot_product : require
#include "vkcore.glsl"
#include "matvec_params.glsl"
#include "blocks_dot_integer.glsl"
#include "matvec_loop.glsl"

// x: dense [tokens, 32 * BLOCKS]; packed, scales and table: w, of [cols, 32 * BLOCKS]; bias: [cols] or none.
// y = epilogue(norm(x) @ w.T + bias). The weight has no table.
void main() { multiply(); }
