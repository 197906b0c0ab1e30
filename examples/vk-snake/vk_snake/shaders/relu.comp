#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = F32;

// x, y: dense floats [count]. y = max(x, 0), and NaN stays NaN.
void main() {
    uint i = thread_index();
    if (i < count) store_float(y, Y_TYPE, i, nan_max(load_float(x, X_TYPE, i), 0.0));
}
