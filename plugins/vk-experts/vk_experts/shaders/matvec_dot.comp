#version 460
#extension GL_EXT_integer_dot_product : require
#include "vkcore.glsl"
#include "matvec_params.glsl"
#include "blocks_dot_integer.glsl"
#include "matvec_loop.glsl"

// The product that matvec_loop.glsl states, for a packed weight with no table, on integer dot products.
void main() { multiply(); }
