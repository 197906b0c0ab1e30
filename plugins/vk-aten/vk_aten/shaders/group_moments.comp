#version 460
#include "vkcore.glsl"
#include "math.glsl"
#include "readonly.glsl"
#include "reduce.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t moments; uint64_t weight; uint64_t means; uint64_t factors;
    uint pixels; uint slab; uint groups; uint members; float eps;
};
CONSTANT int WEIGHT_TYPE = NONE;

// Merges the results of channel_moments.comp over each group of `members` channels. A workgroup takes one group.
// moments: float32 [images, groups, members, slabs, 2]; weight: [groups * members], optional.
// means, factors: float32 [images, groups * members]. A factor is the weight over the group's standard deviation.
void main() {
    uint t = gl_LocalInvocationID.x, slabs = (pixels + slab - 1u) / slab, count = members * slabs, first = group_index() * count;
    float elements = float(pixels) * float(members), total = 0.0, squares = 0.0;
    float origin = uintBitsToFloat(READ_32x2(moments, first).x);  // Summing distances from it keeps a constant group exact.
#define PIXELS_OF(i) float(min(slab, pixels - (i) % slabs * slab))
    for (uint i = t; i < count; i += WORKGROUP) total += PIXELS_OF(i) * (uintBitsToFloat(READ_32x2(moments, first + i).x) - origin);
    float mean = origin + group_sum(total) / elements;
    for (uint i = t; i < count; i += WORKGROUP) {
        vec2 part = uintBitsToFloat(READ_32x2(moments, first + i));
        squares += part.y + PIXELS_OF(i) * (part.x - mean) * (part.x - mean);
    }
    float scale = safe_rsqrt(group_sum(squares) / elements + eps);
    for (uint i = t; i < members; i += WORKGROUP) {
        float gain = WEIGHT_TYPE == NONE ? 1.0 : load_float(weight, WEIGHT_TYPE, group_index() % groups * members + i);
        store_float(means, F32, group_index() * members + i, mean);
        store_float(factors, F32, group_index() * members + i, scale * gain);
    }
}
