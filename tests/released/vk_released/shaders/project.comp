#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; TILE_PARAMS; EPILOGUE_PARAMS; uint64_t x; uint64_t weight; };
#include "epilogue.glsl"
CONSTANT int X_TYPE = F32;
CONSTANT int WEIGHT_TYPE = F32;

vec4 load_a(uint batch, uint row, uint k) { return load_float4(x, X_TYPE, (row * depth + k) / 4u); }
vec4 load_b(uint batch, uint col, uint k) { return load_float4(weight, WEIGHT_TYPE, (col * depth + k) / 4u); }
void store_sums(uint batch, uint row, uint col, vec4 sums) { store_results(row, col, cols, sums); }
#include "tiles.glsl"

// x: dense [rows, depth]; weight: dense [cols, depth], where 4 divides depth. y = epilogue(x @ weight.T).
void main() { multiply_tile(); }
