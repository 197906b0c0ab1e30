#version 460
#include "vkcore.glsl"
#include "reduce.glsl"
#define MORE_PARAMS uint64_t indices; float divisor;
#include "planes.glsl"

CONSTANT int INDICES_TYPE = NONE;
CONSTANT bool MAXIMUM = true;
CONSTANT bool ADAPTIVE = false;
CONSTANT bool COUNTS_PADDING = false;
CONSTANT bool TEAM = false;  // If true, a whole workgroup computes each element. Otherwise one thread does.
CONSTANT uint AHEAD = 1;  // A thread issues this many loads before it waits for one.

// Returns a key that orders candidates as PyTorch does. Of equal values the earliest wins, but the last NaN beats all.
uvec2 merit(float value, uint index) {
    if (is_nan(value)) return uvec2(0xFFFFFFFFu, index);
    uint bits = floatBitsToUint(value);
    return uvec2(bits > 0x80000000u ? ~bits : bits | 0x80000000u, ~index);
}

uvec2 better(uvec2 a, uvec2 b) { return b.x > a.x || (b.x == a.x && b.y > a.y) ? b : a; }

shared uvec2 merits[TEAM ? 256u : 1u];

uvec2 group_best(uvec2 own) {
    uint t = gl_LocalInvocationID.x;
    merits[t] = own;
    for (uint span = WORKGROUP / 2u; span > 0u; span /= 2u) {
        barrier();
        if (t < span) merits[t] = better(merits[t], merits[t + span]);
    }
    barrier();
    return merits[0];
}

// Writes the maximum or the mean of each window. `indices` is optional, int64 and of y's shape. It gets the position of
// each maximum within its channel.
// A mean divides by `divisor` unless that is zero.
void main() {
    uint i = TEAM ? group_index() : thread_index();
    if (i >= count) return;
    Place place = locate(i);
    // The part of the window within the input: `span` positions from `first`, DILATION apart.
    uvec3 first, span, padded_span;
    if (ADAPTIVE) {
        u64vec3 at = u64vec3(place.at), size = u64vec3(INPUT_SIZE), parts = u64vec3(RESULT_SIZE);
        first = uvec3(at * size / parts);
        span = padded_span = uvec3(((at + 1ul) * size + parts - 1ul) / parts) - first;
    } else {
        uvec3 start = place.at * STRIDE;  // This counts from the start of the padding.
        uvec3 skipped = quotients_up(PADDING - min(start, PADDING), DILATION);
        uvec3 reached = min(KERNEL, quotients_up(INPUT_SIZE + PADDING - start, DILATION));
        first = start + skipped * DILATION - PADDING;
        span = reached - min(skipped, reached);
        padded_span = min(KERNEL, INPUT_SIZE + 2u * PADDING - start);
    }

    uvec3 inverse = reciprocal(span);
    uvec2 best = uvec2(0u);
    float sum = 0.0;
    uint stride = TEAM ? WORKGROUP : 1u;
    for (uint start = TEAM ? gl_LocalInvocationID.x : 0u; start < volume(span); start += stride * AHEAD) {
        [[unroll]] for (uint j = 0u; j < AHEAD; j++) {
            uint tap = start + j * stride;
            if (tap >= volume(span)) continue;
            uvec3 source = first + unflatten(tap, span, inverse).xyz * DILATION;
            float value = load_at(place, source);
            if (MAXIMUM) best = better(best, merit(value, flat_index(source, INPUT_SIZE)));
            else sum += value;
        }
    }
    if (TEAM && MAXIMUM) best = group_best(best);
    if (TEAM && !MAXIMUM) sum = group_sum(sum);
    if (TEAM && gl_LocalInvocationID.x != 0u) return;

    if (MAXIMUM) {
        uint rank = best.x, index = rank == 0xFFFFFFFFu ? best.y : ~best.y;
        float value = rank == 0u ? -INFINITY : uintBitsToFloat(rank >= 0x80000000u ? rank & 0x7FFFFFFFu : ~rank);
        store_float(y, Y_TYPE, i, value);
        if (INDICES_TYPE != NONE) store_int(indices, I64, i, int64_t(rank == 0u ? flat_index(first, INPUT_SIZE) : index));
    } else {
        vec3 counted = vec3(COUNTS_PADDING ? padded_span : span);
        store_float(y, Y_TYPE, i, sum / (divisor != 0.0 ? divisor : counted.x * counted.y * counted.z));
    }
}
