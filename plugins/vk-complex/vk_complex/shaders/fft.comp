#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER;
    uint64_t real; uint64_t imag; uint64_t walk; uint64_t y;
    uint64_t radices;  // the factors of `points`, a byte each
    uint size; uint real_step; uint imag_step;
    uint points; uint done; uint count; uint kept; float sign; float scale;
};
#include "signal.glsl"
CONSTANT uint CAPACITY = 1024;  // the points that a workgroup holds

shared vec2 values[2u * CAPACITY];  // Each radix reads one half and writes the other.
shared vec2 roots[CAPACITY];

// real, imag: [rows, size]. y: dense float32 [rows, kept, 2], the first `kept` numbers of each row times `scale`.
// One pass of Stockham's FFT, which joins `points` transforms of length `done` into each longer one. The pass is
// `count` = rows * size / points butterflies. A butterfly is itself such an FFT, of `points` numbers in shared memory.
void main() {
    uint thread = gl_LocalInvocationID.x, first = group_index() * (CAPACITY / points), stride = size / points;
    uint butterflies = min(CAPACITY / points, count - first), held = butterflies * points;
    for (uint i = thread; i < points; i += WORKGROUP) roots[i] = root_of_unity(i, points, sign);
    for (uint i = thread; i < held; i += WORKGROUP) {
        // Neighbouring threads read neighbours in memory: points of one butterfly, or one point of several.
        uint own = stride == 1u ? i / points : i % butterflies, point = stride == 1u ? i % points : i / butterflies;
        uint column = (first + own) % stride;
        vec2 z = load_signal((first + own) / stride, column + point * stride);
        if (done > 1u) z = times(z, root_of_unity(point * (column % done), points * done, sign));
        values[own * points + point] = z;
    }
    barrier();

    uint source = 0u, joined = 1u;
    for (uint64_t rest = radices; rest != 0ul; rest >>= 8) {
        uint radix = uint(rest) & 255u, span = joined * radix, gap = points / radix;
        for (uint i = thread; i < held; i += WORKGROUP) {
            uint point = i % points, at = source + i - point + point / span * joined + point % joined;
            uint turn = point % span * (points / span), root = 0u;
            vec2 sum = values[at];
            for (uint term = 1u; term < radix; term++) {
                root += turn;
                if (root >= points) root -= points;
                sum += times(values[at + term * gap], roots[root]);
            }
            values[CAPACITY - source + i] = sum;
        }
        barrier();
        source = CAPACITY - source;
        joined = span;
    }

    for (uint i = thread; i < held; i += WORKGROUP) {
        uint own = done == 1u ? i / points : i % butterflies, point = done == 1u ? i % points : i / butterflies;
        uint column = (first + own) % stride, at = (column / done * points + point) * done + column % done;
        vec2 z = values[source + own * points + point] * scale;
        if (at < kept) AT_32x2(y, (first + own) / stride * kept + at) = floatBitsToUint(z);
    }
}
