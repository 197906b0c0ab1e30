#version 460
#include "matrix_units.glsl"
#include "grouped.glsl"
#include "tiles_direct.glsl"

// The product that grouped.glsl states, for halves x and a packed weight that is unpacked in registers.
void main() { multiply_group(); }
