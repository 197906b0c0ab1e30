#version 460
#include "vkcore.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t x; uint64_t cosines; uint64_t sines; uint64_t y; uint64_t walk;
    uint count; uint width; uint rotated; uint x_step; uint cos_step; uint sin_step;
};
CONSTANT int X_TYPE = F32;
CONSTANT int COSINES_TYPE = F32;
CONSTANT int SINES_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT bool INTERLEAVED = false;  // If true, a pair is two neighbours. Otherwise i pairs with i + rotated / 2.
CONSTANT bool SHARED_ANGLES = false;  // If true, the tables have an entry for each pair, not for each element.

// x, y: [..., width]; cosines, sines: [..., rotated] or [..., rotated / 2]; the walk covers the leading axes.
// y is x with its first `rotated` elements turned pair by pair. Each thread handles one element.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint row = i / width, at = i % width, pairs = rotated / 2u, first = walk_offset(0, row);
    float value = load_float(x, X_TYPE, first + at * x_step);
    if (at < rotated) {
        bool is_second = INTERLEAVED ? at % 2u == 1u : at >= pairs;
        uint gap = INTERLEAVED ? 1u : pairs, angle = !SHARED_ANGLES ? at : INTERLEAVED ? at / 2u : at % pairs;
        float partner = load_float(x, X_TYPE, first + (is_second ? at - gap : at + gap) * x_step);
        value = value * load_float(cosines, COSINES_TYPE, walk_offset(1, row) + angle * cos_step)
            + (is_second ? partner : -partner) * load_float(sines, SINES_TYPE, walk_offset(2, row) + angle * sin_step);
    }
    store_float(y, Y_TYPE, walk_offset(3, row) + at, value);
}
