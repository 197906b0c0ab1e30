#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t a; uint64_t b; uint64_t bias; EPILOGUE_PARAMS; TILE_PARAMS;
    uint a_batch; uint a_line; uint a_step; uint b_batch; uint b_line; uint b_step;
};
#include "epilogue.glsl"
#include "matmul_operands.glsl"
#include "tiles.glsl"

// a: floats [batch, rows, depth] and b: [batch, cols, depth], with any strides; y: dense [batch * rows, cols].
// y = epilogue(ALPHA * a @ b.T + BETA * bias), in float32.
void main() { multiply_tile(); }
