#version 460
#include "vkcore.glsl"

layout(push_constant) uniform Params { VK_HEADER; uint64_t ends; uint64_t chosen; uint64_t shares; uint rows; uint groups; };
CONSTANT int ENDS_TYPE = I32;

// ends: [groups], the rising row numbers at which the groups end. chosen: int32 [rows], the group of each row.
// shares: float32 [rows], which is 1, or 0 for a row past the last group.
void main() {
    uint row = thread_index(), low = 0u, high = groups;
    if (row >= rows) return;
    while (low < high) {
        uint middle = (low + high) / 2u;
        if (load_int(ends, ENDS_TYPE, middle) > int64_t(row)) high = middle;
        else low = middle + 1u;
    }
    AT_32(chosen, row) = min(low, groups - 1u);
    store_float(shares, F32, row, float(low < groups));
}
