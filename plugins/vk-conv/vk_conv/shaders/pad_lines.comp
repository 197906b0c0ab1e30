#version 460
#include "vkcore.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t x; uint64_t y; uint64_t walk; uint lines; uint width; uint step; };
CONSTANT int X_TYPE = F32; CONSTANT int Y_TYPE = F32;

// x: floats [lines, width], its lines found by `walk` and their elements `step` apart.
// y: dense [lines, width rounded up to four], filled out with zeros.
void main() {
    uint quads = (width + 3u) / 4u, line = thread_index() / quads, k = thread_index() % quads * 4u;
    if (line >= lines) return;
    uint first = walk_offset(0u, line);
    vec4 values = vec4(0.0);
    [[unroll]] for (uint i = 0u; i < 4u; i++)
        if (k + i < width) values[i] = load_float(x, X_TYPE, first + (k + i) * step);
    store_float4(y, Y_TYPE, thread_index(), values);
}
