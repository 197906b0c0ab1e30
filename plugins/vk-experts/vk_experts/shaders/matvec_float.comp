#version 460
#define FLOAT_WEIGHT
#include "vkcore.glsl"
#include "matvec_params.glsl"
#include "blocks_dot.glsl"
#include "matvec_loop.glsl"

// The product that matvec_loop.glsl states, for a float weight.
void main() { multiply(); }
