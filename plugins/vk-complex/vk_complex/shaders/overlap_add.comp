#version 460
#include "vkcore.glsl"
#include "math.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t frames; uint64_t window; uint64_t y;
    uint total; uint samples; uint count; uint size; uint hop; uint start;
    uint row_step; uint frame_step; uint sample_step;
};
CONSTANT int FRAMES_TYPE = F32;
CONSTANT int WINDOW_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT float LEAST_WEIGHT = 0.0;

// frames: [rows, count, size], `hop` samples apart. window: dense [size]. y: dense [rows, samples], from `start` on.
// A sample is the sum of the windowed frames over it, divided by that of the squared windows, or 0 past the last frame.
void main() {
    uint i = thread_index();
    if (i >= total) return;
    uint at = i % samples + start, first = at < size ? 0u : (at - size) / hop + 1u, end = min(at / hop + 1u, count);
    float sum = 0.0, weight = 0.0;
    for (uint frame = first; frame < end; frame++) {
        uint within = at - frame * hop;
        float w = load_float(window, WINDOW_TYPE, within);
        sum += w * load_float(frames, FRAMES_TYPE, i / samples * row_step + frame * frame_step + within * sample_step);
        weight += w * w;
    }
    if (first < end && weight < LEAST_WEIGHT) raise_fault(at);
    store_float(y, Y_TYPE, i, first < end ? safe_div(sum, weight) : 0.0);
}
