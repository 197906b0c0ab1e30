#version 460
#include "vkcore.glsl"
#include "combine.glsl"
#include "walk.glsl"

layout(push_constant) uniform Params {
    VK_HEADER; uint64_t values; uint64_t offsets; uint64_t entries; uint64_t partials; uint64_t y; uint64_t walk;
    uint entry_count; uint width; uint gap; uint span;
};
CONSTANT int VALUES_TYPE = F32;
CONSTANT int ENTRIES_TYPE = NONE;
CONSTANT int PARTIALS_TYPE = NONE;
CONSTANT int Y_TYPE = F32;
CONSTANT bool IS_FIRST = true;
CONSTANT bool IS_LAST = true;
CONSTANT bool INCLUDES_SELF = true;

uint element(uint place, uint column) { return (ENTRIES_TYPE == NONE ? place : AT_32(entries, place)) * width + column; }

int64_t number_at(uint place, uint column) {
    if (IS_FIRST) return load_number(values, VALUES_TYPE, walk_offset(0, element(place, column)));
    return load_number(partials, PARTIALS_TYPE, place * width + column);
}

// Combines rows of values into y.
// values: [entry_count, width], with any strides. The walk's second tensor gives each column's offset in y.
// offsets: int32 [entry_count], in ascending order, says where in y each row goes.
// entries says which row of `values` belongs to each offset. Without it, the rows are in the same order.
// Rows with one offset are combined in rounds. In each, the first of them in a block of `span` places absorbs those
// at the block's multiples of `gap`, and leaves the result in `partials`. The last round writes y.
void main() {
    uint place = thread_index() / width, column = thread_index() % width;
    if (place >= entry_count || has_fault()) return;
    uint offset = AT_32(offsets, place), target = offset + walk_offset(1, column);
    if (OP == REPLACE) {
        if (place + 1u < entry_count && AT_32(offsets, place + 1u) == offset) return;
        copy_element(values, VALUES_TYPE, walk_offset(0, element(place, column)), y, Y_TYPE, target);
        return;
    }
    if (place % span != 0u && AT_32(offsets, place - 1u) == offset) return;
    int64_t total = number_at(place, column);
    if (IS_LAST && INCLUDES_SELF) total = combine(load_number(y, Y_TYPE, target), total);
    uint end = min(place - place % span + span, entry_count);
    for (uint next = place - place % gap + gap; next < end && AT_32(offsets, next) == offset; next += gap) {
        total = combine(total, number_at(next, column));
    }
    if (IS_LAST) store_number(y, Y_TYPE, target, total);
    else store_number(partials, PARTIALS_TYPE, place * width + column, total);
}
