#version 460
#include "vkcore.glsl"
#include "implicit_product.glsl"
#include "tiles.glsl"

// All dense floats. x: [images, *INPUT_SIZE, GROUPS, channels], where 4 divides channels;
// weight: [GROUPS * cols, *KERNEL, channels];
// bias: [GROUPS * cols] or none; y: [images, *RESULT_SIZE, GROUPS * cols], through the epilogue.
void main() {
    measure();
    multiply_tile();
}
