#version 460
#include "vkcore.glsl"
#include "math.glsl"

// A tensor arrives as its address, and sets the constant NAME_TYPE to its dtype.
layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t gate; uint64_t y; uint count; };
CONSTANT int X_TYPE = F32;
CONSTANT int GATE_TYPE = F32;
CONSTANT int Y_TYPE = F32;

// x, gate, y: dense floats [count]. y = x / (1 + |x|) * gate. Each thread handles one element.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    float value = load_float(x, X_TYPE, i);
    store_float(y, Y_TYPE, i, safe_div(value, 1.0 + abs(value)) * load_float(gate, GATE_TYPE, i));
}
