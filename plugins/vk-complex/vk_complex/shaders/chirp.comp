#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t real; uint64_t imag; uint64_t walk; uint64_t y;
    uint size; uint real_step; uint imag_step;
    uint count; uint rows; uint width; uint period; float sign; float scale;
};
#include "signal.glsl"
const int SPREAD = 0, MULTIPLY = 1, FINISH = 2;
CONSTANT int STAGE = SPREAD;

// exp(direction * pi i k^2 / period)
vec2 chirp(uint k, float direction) {
    return root_of_unity(uint(uint64_t(k) * uint64_t(k) % uint64_t(2u * period)), 2u * period, direction);
}

// The elementwise steps of Bluestein's transform of length `period`. y: dense float32 [count / width, width, 2].
// SPREAD gives each of the `rows` rows times the chirp, padded with zeros, and then one row that holds the filter.
// MULTIPLY gives each row of their spectra times that last one. FINISH gives each row times the chirp and `scale`.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint row = i / width, at = i % width;
    vec2 z = vec2(0.0);
    if (STAGE == MULTIPLY) z = times(load_signal(row, at), load_signal(rows, at));
    else if (STAGE == FINISH) z = times(load_signal(row, at), chirp(at, sign)) * scale;
    else if (row < rows && at < period) z = times(load_signal(row, at), chirp(at, sign));
    else if (row == rows && min(at, width - at) < period) z = chirp(min(at, width - at), -sign);
    AT_32x2(y, i) = floatBitsToUint(z);
}
