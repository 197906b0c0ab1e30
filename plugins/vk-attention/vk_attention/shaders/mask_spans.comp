#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t mask; uint64_t spans; uint keys; };
CONSTANT int MASK_TYPE = BOOL;
CONSTANT uint AHEAD = 8;  // A thread issues this many loads before it waits for one.

shared uint first, end, plain_count, has_clear_key;

// Finds the span of keys that each row of a mask lets through.
// mask: dense [rows, keys], bool or additive; spans: int32 [rows, 4], each (first, end, is plain, 0). Keys outside
// first..end have no weight. A span is plain if the mask changes no score inside it. Each workgroup takes one row.
void main() {
    uint t = gl_LocalInvocationID.x, row = group_index();
    if (t == 0u) {
        first = keys;
        end = plain_count = has_clear_key = 0u;
    }
    barrier();
    uint own_first = keys, own_end = 0u, own_plain = 0u, own_clear = 0u;
    for (uint start = t; start < keys; start += AHEAD * WORKGROUP) {
        float values[AHEAD];
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) values[i] = load_float(mask, MASK_TYPE, row * keys + min(start + i * WORKGROUP, keys - 1u));
        [[unroll]] for (uint i = 0u; i < AHEAD; i++) {
            uint key = start + i * WORKGROUP;
            float bias = MASK_TYPE != BOOL ? values[i] : values[i] != 0.0 ? 0.0 : -INFINITY;
            if (key >= keys || (!is_nan(bias) && bias <= -1e30)) continue;
            own_first = min(own_first, key);
            own_end = key + 1u;
            own_plain += uint(!is_nan(bias) && bias == 0.0);
            own_clear |= uint(bias > -1e20);
        }
    }
    uvec4 found = uvec4(subgroupMin(own_first), subgroupMax(own_end), subgroupAdd(own_plain), subgroupOr(own_clear));
    if (subgroupElect() && found.y > 0u) {
        atomicMin(first, found.x);
        atomicMax(end, found.y);
        atomicAdd(plain_count, found.z);
        atomicOr(has_clear_key, found.w);
    }
    barrier();
    if (t != 0u) return;
    // A huge negative bias hides a key only if some other key lacks one. If all keys have it, the row attends to all.
    if (has_clear_key != 0u) AT_32x4(spans, row) = uvec4(first, end, uint(plain_count == end - first), 0u);
    else AT_32x4(spans, row) = MASK_TYPE == BOOL ? uvec4(0u, 0u, 1u, 0u) : uvec4(0u, keys, 0u, 0u);
}
