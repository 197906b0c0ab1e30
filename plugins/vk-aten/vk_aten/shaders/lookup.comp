#version 460
#include "vkcore.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t y; uint64_t walk; uint64_t index0; uint64_t index1; uint64_t index2;
    uint size0; uint stride0; uint size1; uint stride1; uint size2; uint stride2; uint count;
};
CONSTANT int X_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int INDEX0_TYPE = NONE;
CONSTANT int INDEX1_TYPE = NONE;
CONSTANT int INDEX2_TYPE = NONE;
CONSTANT bool WRAPS = false;  // If true, negative indices count from the end.

bool is_valid = true;

uint offset_from(uint64_t indices, int type, uint tensor, uint size, uint stride) {
    if (type == NONE) return 0u;
    int64_t given = load_int(indices, type, walk_offset(tensor, thread_index()));
    int64_t index = WRAPS && given < 0l ? given + int64_t(size) : given;
    if (uint64_t(index) < uint64_t(size)) return uint(index) * stride;
    if (is_valid) raise_fault(given);
    is_valid = false;
    return 0u;
}

// y: dense, `count` elements. For each, `walk` gives a base offset in x and a place in up to three index tensors.
// y = x[base + the sum of index * stride], or that offset itself if there is no x.
// An index that is out of range raises a fault.
void main() {
    uint i = thread_index();
    if (i >= count) return;
    uint offset = walk_offset(0, i) + offset_from(index0, INDEX0_TYPE, 1u, size0, stride0)
        + offset_from(index1, INDEX1_TYPE, 2u, size1, stride1) + offset_from(index2, INDEX2_TYPE, 3u, size2, stride2);
    if (X_TYPE == NONE) store_int(y, Y_TYPE, i, int64_t(offset));
    else if (is_valid) copy_element(x, X_TYPE, offset, y, Y_TYPE, i);
    else store_float(y, Y_TYPE, i, 0.0);
}
