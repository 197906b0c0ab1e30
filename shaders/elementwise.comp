#version 460
#include "vkcore.glsl"
#include "formula.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t x0; uint64_t x1; uint64_t x2; uint64_t x3; uint64_t x4; uint64_t x5;
    uint64_t y; uint64_t walk; uint count;
};
CONSTANT int X0_TYPE = NONE; CONSTANT int X1_TYPE = NONE; CONSTANT int X2_TYPE = NONE;
CONSTANT int X3_TYPE = NONE; CONSTANT int X4_TYPE = NONE; CONSTANT int X5_TYPE = NONE;
CONSTANT int Y_TYPE = F32;

#define INPUT(n, x, type) (type == NONE ? 0.0 : load_float(x, type, walk_offset(n + 1, i)))

// y and the inputs: `count` elements of one shape, with any strides and types. y = formula(x0, ...), in float32.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    float result = run_formula(
        INPUT(0, x0, X0_TYPE), INPUT(1, x1, X1_TYPE), INPUT(2, x2, X2_TYPE),
        INPUT(3, x3, X3_TYPE), INPUT(4, x4, X4_TYPE), INPUT(5, x5, X5_TYPE));
    store_float(y, Y_TYPE, walk_offset(0, i), result);
}
