#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t y; int64_t start; int64_t step;
    float start_leading; float start_rest; float step_leading; float step_rest; uint count;
};
CONSTANT int Y_TYPE = I64;
CONSTANT bool IS_WHOLE = true;

// y: dense [count]. y[i] = start + i * step.
// It is computed in integers if IS_WHOLE. Otherwise each number is the sum of a leading part and a rest, for precision.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    int64_t whole = start + int64_t(i) * step;
    precise float real = (start_leading + float(i) * step_leading) + (start_rest + float(i) * step_rest);
    if (IS_FLOAT(Y_TYPE)) store_float(y, Y_TYPE, i, IS_WHOLE ? float(whole) : real);
    else store_int(y, Y_TYPE, i, whole);
}
