#version 460
#include "vkcore.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t y; uint64_t start; uint64_t walk; uint count; uint step; uint last_start;
};
CONSTANT int X_TYPE = F32;
CONSTANT int Y_TYPE = F32;
CONSTANT bool WRITES = false;

// Copies `count` elements out of a window of x into y, or if WRITES from x into a window of y.
// start: one int64. The window lies start * step elements into its tensor, and fits for 0 <= start <= last_start.
void main() {
    uint i = thread_index();
    if (i >= count || (WRITES && has_fault())) return;
    int64_t first = load_int(start, I64, 0u);
    if (first < 0l || first > int64_t(last_start)) {
        if (i == 0u) raise_fault(first);
        return;
    }
    uint skip = uint(first) * step;
    copy_element(x, X_TYPE, walk_offset(0, i) + (WRITES ? 0u : skip), y, Y_TYPE, walk_offset(1, i) + (WRITES ? skip : 0u));
}
