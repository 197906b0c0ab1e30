#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t alpha; uint64_t y; uint64_t walk; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int ALPHA_TYPE = F32;
CONSTANT int Y_TYPE = F32;

// x, alpha: floats of y's shape, with any strides. y: dense floats [count]. y = x + sin(alpha * x)^2 / alpha.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    float value = load_float(x, X_TYPE, walk_offset(0u, i));
    float frequency = load_float(alpha, ALPHA_TYPE, walk_offset(1u, i));
    float sine = safe_sin(frequency * value);
    store_float(y, Y_TYPE, i, value + safe_div(sine * sine, frequency));
}
