#version 460
#include "vkcore.glsl"
#include "order.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t x; uint64_t x_places; uint64_t y; uint64_t y_places; uint64_t walk;
    uint count; uint width; uint y_width; uint run; uint merged; uint keep;
};
CONSTANT int X_TYPE = F32;
CONSTANT int X_PLACES_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT int Y_PLACES_TYPE = I32;
CONSTANT bool DESCENDING = false;

int64_t key_at(uint i) {
    int64_t key = load_key(x, X_TYPE, walk_offset(0, i));
    return DESCENDING ? ~key : key;
}

// One round of a merge sort.
// x: [count / width, width], with any strides, in sorted runs of `run`. y: dense rows of `y_width`, in stably sorted
// runs of `merged`. Only the first `keep` elements of a run are read or written.
// y_places has y's shape. It gets each element's column in x, or, if there is an x_places, the entry at that column.
void main() {
    uint i = thread_index(), row = i / width, column = i % width, rank = column % run;
    if (i >= count || rank >= keep) return;
    uint first = column - column % merged, end = min(first + merged, width), own = column - rank;
    int64_t key = key_at(i);
    for (uint start = first; start < end && rank < keep; start += run) {
        uint low = 0u, high = start == own ? 0u : min(min(run, end - start), keep);
        while (low < high) {
            uint middle = (low + high) / 2u;
            int64_t other = key_at(row * width + start + middle);
            if (other < key || (other == key && start < own)) low = middle + 1u;
            else high = middle;
        }
        rank += low;
    }
    if (rank >= keep) return;
    uint target = row * y_width + first + rank;
    copy_element(x, X_TYPE, walk_offset(0, i), y, Y_TYPE, target);
    store_int(y_places, Y_PLACES_TYPE, target, int64_t(X_PLACES_TYPE == NONE ? column : AT_32(x_places, i)));
}
